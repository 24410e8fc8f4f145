// Replaces the kernels' ptx_flags.cuh. A wait holds up every fiber, so only another host thread can end it.
#pragma once
#include "ptx.cuh"

namespace emulator {
[[noreturn]] void fail(const char* format, ...);
void block(const char* instruction, const u32& watched);
}

extern "C" {
int clock_gettime(int clock, i64* seconds_and_nanoseconds) noexcept;
int usleep(u32 microseconds);
}

inline void follow_and_hold_next_kernel() { follow_previous_kernel(); }
inline u32 acquire_flag(const u32* flag) { return __atomic_load_n(flag, __ATOMIC_ACQUIRE); }
inline void release_flag(u32* flag) { __atomic_store_n(flag, 1, __ATOMIC_RELEASE); }
inline u32 count_up(u32* counter) { return ++*counter; }
inline void fence_global_boxes() {}

// The counts come from the same grid, so the other fibers go on.
inline void await_count(const u32* counter, u32 count) {
    while (*counter < count) emulator::block("await_count", *counter);
}

inline u64 nanoseconds() {
    constexpr int MONOTONIC = 1;
    i64 time[2];
    clock_gettime(MONOTONIC, time);
    return time[0] * 1000000000 + time[1];
}

inline void doze() { usleep(100); }
inline void time_out() { emulator::fail("a wait for a flag timed out"); }
