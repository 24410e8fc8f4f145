// Replaces the kernels' file of this name.
#pragma once
#include "ptx.cuh"
#include "ptx_mma.cuh"

namespace emulator {
void mma_held(int n, float* d, const u32* a, MmaOperand b, Site);
void wait_for_mmas(u32 pending, Site);
}  // namespace emulator

template <int PENDING> inline void mma_wait_but(CALLER) { emulator::wait_for_mmas(PENDING, site); }
template <int COUNT> inline void pin_pairs(u32*) {}

template <int N, class T> inline void mma_held(float* d, const u32* a, u32 b, CALLER) {
    static_assert(N == 64 || N == 128);
    emulator::mma_held(N, d, a, emulator::MmaOperand::of<MnMajor<T>>(b), site);
}

inline float fast_log2(float x) { return __builtin_log2f(x); }
