// Waits for flags, each with a time limit.
#pragma once
#include "ptx.cuh"
#include "ptx_flags.cuh"

// Called by a whole warp. `patience` is in nanoseconds.
INLINE void await_flag(const u32* flag, u64 patience) {
    const u64 start = nanoseconds();
    while (__any_sync(ALL_LANES, !acquire_flag(flag))) {
        if (nanoseconds() - start > patience) time_out();
        doze();
    }
}

// One warp, which holds its stream until a flag is raised. The driver's own waits have no time limit.
struct AwaitFlag {
    struct Arguments {
        const u32* flag;
        u64 patience;
    };

    static INLINE void run(const Arguments& x) {
        follow_and_hold_next_kernel();
        await_flag(x.flag, x.patience);
    }
};
