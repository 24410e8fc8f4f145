// Holds SMs for a time, as a collective's kernel does. Benchmarks use it where there is only one GPU.
#pragma once
#include "ptx_flags.cuh"

struct Occupy {
    // Too much for a GEMM's CTA, or a second of these, to fit beside it.
    static constexpr int SHARED_BYTES = 120 * 1024;

    struct Arguments {
        u64 duration;  // In nanoseconds.
    };

    static INLINE void run(const Arguments& x) {
        follow_and_hold_next_kernel();
        for (const u64 start = nanoseconds(); nanoseconds() - start < x.duration;) doze();
    }
};
