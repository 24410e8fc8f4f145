// Replaces the kernels' file of this name.
#pragma once
#include "ptx_numbers.cuh"

inline void warp_mma(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], CALLER) {
    const auto of_all_lanes = [site](u32 value) { return emulator::gather("warp_mma", ALL_LANES, value, site); };
    const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int half = 0; half < 2; half++) {
        const emulator::Gathered rows[] = {of_all_lanes(a[2 * half]), of_all_lanes(a[2 * half + 1])};
        const emulator::Gathered columns = of_all_lanes(b[half]);
        if (columns.lanes != ALL_LANES) __builtin_trap();
        for (int i = 0; i < 4; i++)
            for (int pair = 0; pair < 4; pair++) {
                const float2 left = unpack<bf16>(rows[i / 2].values[4 * g + pair]);
                const float2 right = unpack<bf16>(columns.values[4 * (2 * t + i % 2) + pair]);
                d[i] += left.x * right.x + left.y * right.y;
            }
    }
}

inline u32 scale_pair(u32 pair, u16 factor) {
    const float2 values = unpack<bf16>(pair);
    return pack<bf16>(values.x * unpack<bf16>(factor).x, values.y * unpack<bf16>(factor).x);
}

template <u32 MASK> inline u32 merge_bits(u32 ones, u32 zeros) { return (ones & MASK) | (zeros & ~MASK); }
