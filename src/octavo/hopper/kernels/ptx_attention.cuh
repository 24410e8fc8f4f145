// The PTX that attention adds to the GEMM's.
#pragma once
#include "ptx_mma.cuh"

// Returns when all but the last PENDING commits have finished.
template <int PENDING> INLINE void mma_wait_but() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// `pin`, for an operand in registers.
template <int COUNT> INLINE void pin_pairs(u32* a) {
    UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(a[i])::"memory");
}

#define HELD_MMA(kind, slots, A, B, KEEP, ...)                                                         \
    asm volatile("{.reg .pred p; .reg .b64 b; setp.ne.b32 p, " KEEP ", 0; mov.b64 b, {" B ", 0x40000040};" \
                 " wgmma.mma_async.sync.aligned." kind " {" slots "}, {" A "}, b, p, 1, 1, 1;}"        \
                 : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"(1))
#define HELD_BY_TYPE(shape, ...)                                                   \
    if constexpr (same<T, bf16>) HELD_MMA(shape "k16.f32.bf16.bf16", __VA_ARGS__); \
    else HELD_MMA(shape "k16.f32.f16.f16", __VA_ARGS__)

// d[64, N] += A[64, 16] B[16, N], where B is `MnMajor<T>` and A is in registers, which must not change until the wait.
// A lies as an accumulator of 16 columns does: a[i] is the pair that would be d[2i] and d[2i + 1].
template <int N, class T> INLINE void mma_held(float* d, const u32* a, u32 b) {
    static_assert(N == 64 || N == 128);
    if constexpr (N == 64) {
        HELD_BY_TYPE("m64n64", SLOTS_32, "%32, %33, %34, %35", "%36", "%37", TIE_32(0));
    } else {
        HELD_BY_TYPE("m64n128", SLOTS_64, "%64, %65, %66, %67", "%68", "%69", TIE_32(0), TIE_32(32));
    }
}

INLINE float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
