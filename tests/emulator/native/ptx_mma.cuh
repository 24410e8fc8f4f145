// Replaces the kernels' file of this name.
#pragma once
#include "builtins.hpp"

namespace emulator {
struct MmaOperand {
    enum { E4M3, E5M2, INT8, BF16, F16 } type;
    bool mn_major;
    u32 descriptor;

    template <class T> static MmaOperand of(u32 descriptor) {
        using E = typename Stored<T>::Element;
        const auto type = same<E, e4m3> ? E4M3 : same<E, e5m2> ? E5M2 : same<E, bf16> ? BF16 : F16;
        return {type, Stored<T>::MN_MAJOR, descriptor};
    }
};

void mma(int n, float* d, MmaOperand a, MmaOperand b, bool keep, Site);
}  // namespace emulator

void mma_begin(CALLER);
void mma_commit();
void mma_wait(CALLER);
template <int COUNT> inline void pin(float*) {}

constexpr u32 NEXT_64_LINES = 8192 / 16 << 16;

template <int N, class A, class B> inline void mma(float* d, u32 a, u32 b, bool keep, CALLER) {
    static_assert(N == 64 || N == 128 || N == 256);
    emulator::mma(N, d, emulator::MmaOperand::of<A>(a), emulator::MmaOperand::of<B>(b), keep, site);
}
