// The PTX of flags in global memory, by which a kernel meets work on another stream.
#pragma once
#include "types.cuh"

// `follow_previous_kernel`, but the next kernel may not start early: it would take the SMs left for the other stream.
INLINE void follow_and_hold_next_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

INLINE u32 acquire_flag(const u32* flag) {
    u32 value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}

INLINE void release_flag(u32* flag) { asm volatile("st.release.sys.global.u32 [%0], 1;" ::"l"(flag) : "memory"); }

// Returns the new count. Whoever reaches the total has acquired what all the others had written.
INLINE u32 count_up(u32* counter) {
    u32 old;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(old) : "l"(counter) : "memory");
    return old + 1;
}

// Called by a whole warp, which then sees what was written before each `count_up`.
INLINE void await_count(const u32* counter, u32 count) {
    u32 seen;
    do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    while (__any_sync(ALL_LANES, seen < count));
}

// Orders this thread's ordinary accesses to global memory with its boxes.
INLINE void fence_global_boxes() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

INLINE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

INLINE void doze() { asm volatile("nanosleep.u32 200;"); }

// Ends the kernel. The host sees an error from its next call that waits for the device.
INLINE void time_out() { asm volatile("trap;"); }
