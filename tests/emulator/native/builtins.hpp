// The part of CUDA C++ that the kernels use. As under NVRTC, no standard header is included.
#pragma once

#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __noinline__ __attribute__((noinline))
// The entry point calls the body itself, so that tensor maps stay in the launch's one copy of the arguments.
#define __global__ inline

#include "types.cuh"

struct alignas(8) int2 { int x, y; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

namespace emulator {

constexpr u32 MAX_ARGUMENT_BYTES = 32764;

struct Index { u32 x; };
struct Site { const char* file; int line; };
constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }

struct Launch {
    void (*body)(const void*);
    const char* arguments;
    u32 given_bytes, least_bytes, most_bytes;
    u32 ctas, threads, cluster, ctas_per_sm, shared_bytes;
    char *statics, *statics_end;
};

// Returns null, or what went wrong.
const char* launch(const Launch&);

// Waits for the warp's living lanes, which `lanes` names, and gives each one's value.
struct Gathered { u32 lanes, values[32]; };
const Gathered& gather(const char* instruction, u32 mask, u32 value, Site);

template <class To, class From> inline To bits(From value) { return __builtin_bit_cast(To, value); }

template <class T> inline T shuffle(const char* instruction, u32 mask, T value, u32 lane, Site site) {
    const Gathered& all = gather(instruction, mask, bits<u32>(value), site);
    return bits<T>(all.lanes >> lane % 32 & 1 ? all.values[lane % 32] : ~0u);
}

u32 lanes_with(const Gathered&, u32 value);

}  // namespace emulator

// A last parameter that holds the caller's line, for messages.
#define CALLER emulator::Site site = emulator::here()

extern emulator::Index threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads(CALLER);
inline void __syncwarp(u32 mask = ALL_LANES, CALLER) { emulator::gather("__syncwarp", mask, 0, site); }

template <class T> inline T __shfl_sync(u32 mask, T value, int lane, int width = 32, CALLER) {
    return emulator::shuffle("__shfl_sync", mask, value, threadIdx.x % 32 / width * width + lane % width, site);
}

template <class T> inline T __shfl_xor_sync(u32 mask, T value, int flip, CALLER) {
    return emulator::shuffle("__shfl_xor_sync", mask, value, threadIdx.x ^ flip, site);
}

template <class T> inline T __shfl_up_sync(u32 mask, T value, u32 by, CALLER) {
    const u32 lane = threadIdx.x % 32;
    return emulator::shuffle("__shfl_up_sync", mask, value, lane < by % 32 ? lane : lane - by, site);
}

template <class T> inline u32 __match_any_sync(u32 mask, T value, CALLER) {
    const u32 word = emulator::bits<u32>(value);
    return lanes_with(emulator::gather("__match_any_sync", mask, word, site), word);
}

inline u32 __ballot_sync(u32 mask, int vote, CALLER) {
    return lanes_with(emulator::gather("__ballot_sync", mask, vote != 0, site), 1);
}

inline int __any_sync(u32 mask, int vote, CALLER) {
    return lanes_with(emulator::gather("__any_sync", mask, vote != 0, site), 1) != 0;
}

inline u32 __reduce_max_sync(u32 mask, u32 value, CALLER) {
    const emulator::Gathered& all = emulator::gather("__reduce_max_sync", mask, value, site);
    for (u32 lane = 0; lane < 32; lane++)
        if (all.lanes >> lane & 1 && all.values[lane] > value) value = all.values[lane];
    return value;
}

inline int __popc(u32 v) { return __builtin_popcount(v); }
inline u32 __float_as_uint(float v) { return emulator::bits<u32>(v); }
inline float __uint_as_float(u32 v) { return emulator::bits<float>(v); }
u32 __byte_perm(u32 low, u32 high, u32 selector);

template <class T, class U> inline T atomicAdd(T* to, U step) {
    const T old = *to;
    *to = old + T(step);
    return old;
}

inline u64 atomicCAS(u64* to, u64 expected, u64 value) {
    const u64 old = *to;
    if (old == expected) *to = value;
    return old;
}

inline u32 atomicMax(u32* to, u32 value) {
    const u32 old = *to;
    *to = old > value ? old : value;
    return old;
}

inline u32 atomicMin(u32* to, u32 value) {
    const u32 old = *to;
    *to = old < value ? old : value;
    return old;
}

inline u32 atomicInc(u32* to, u32 last) {
    const u32 old = *to;
    *to = old >= last ? 0 : old + 1;
    return old;
}

extern "C" {
float fabsf(float) noexcept;
float fmaf(float, float, float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;
}

// CUDA has these pairs alone, so any other mixture is as ambiguous here as there.
#define MIN_MAX(Result, A, B)                                                         \
    inline Result min(A a, B b) { return Result(a) < Result(b) ? Result(a) : Result(b); } \
    inline Result max(A a, B b) { return Result(a) > Result(b) ? Result(a) : Result(b); }
MIN_MAX(int, int, int) MIN_MAX(u32, u32, u32) MIN_MAX(u32, int, u32) MIN_MAX(u32, u32, int)
MIN_MAX(i64, i64, i64) MIN_MAX(u64, u64, u64) MIN_MAX(u64, i64, u64) MIN_MAX(u64, u64, i64)
#undef MIN_MAX
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
