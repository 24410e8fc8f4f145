// Replaces the kernels' file of this name.
#pragma once
#include "ptx.cuh"
#include "ptx_mma.cuh"
#include "ptx_numbers.cuh"

namespace emulator {
void mma_held(int n, float* d, const u32* a, MmaOperand b, bool keep, Site);
void wait_for_mmas(u32 pending, Site);
}  // namespace emulator

template <int PENDING> inline void mma_wait_but(CALLER) { emulator::wait_for_mmas(PENDING, site); }
template <int COUNT> inline void pin_pairs(u32*) {}

template <int N, class B> inline void mma_held(float* d, const u32* a, u32 b, bool keep = true, CALLER) {
    static_assert(N == 64 || N == 128);
    emulator::mma_held(N, d, a, emulator::MmaOperand::of<B>(b), keep, site);
}

template <int N> inline void mma_integers(u32* d, u32 a, u32 b, bool keep, CALLER) {
    constexpr auto type = emulator::MmaOperand::INT8;
    emulator::mma(N, reinterpret_cast<float*>(d), {type, false, a}, {type, false, b}, keep, site);
}

inline void prefetch_to_l2(const void*) {}

inline float biased(u32 integer) { return __uint_as_float(integer + 0x4B400000); }

inline u32 warp_max(u32 value, CALLER) {
    for (u32 each : emulator::gather("warp_max", ALL_LANES, value, site).values) value = max(value, each);
    return value;
}

inline u32 add_pairs(u32 a, u32 b) {
    return pack<bf16>(unpack<bf16>(a).x + unpack<bf16>(b).x, unpack<bf16>(a).y + unpack<bf16>(b).y);
}

inline float fast_log2(float x) { return __builtin_log2f(x); }
