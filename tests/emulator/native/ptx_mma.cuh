// Replaces the kernels' file of this name.
#pragma once
#include "builtins.hpp"

namespace emulator {
void mma(int n, float* d, u32 a, u32 b, bool keep, Site);
}  // namespace emulator

void mma_begin(CALLER);
void mma_commit();
void mma_wait(CALLER);
template <int COUNT> inline void pin(float*) {}

template <int N> inline void mma(float* d, u32 a, u32 b, bool keep, CALLER) {
    static_assert(N == 64 || N == 128 || N == 256);
    emulator::mma(N, d, a, b, keep, site);
}
