// A ring of slots in shared memory between producers and consumers. Each thread keeps its own position in it.
#pragma once
#include "ptx.cuh"

// By a whole warp. It counts as VOICES arrivals.
INLINE void warp_arrive(u32 barrier) {
    __syncwarp();
    if (VOICES > 1 || elected()) barrier_arrive(barrier);
    __syncwarp();
}

template <int SLOTS> struct Ring {
    static constexpr int BYTES = 16 * SLOTS;
    u32 barriers, slot = 0, parity = 0;

    INLINE void init(u32 producers, u32 consumers) const {
        UNROLL for (int i = 0; i < SLOTS; i++) {
            barrier_init(barriers + 8 * i, producers);
            barrier_init(barriers + 8 * (SLOTS + i), consumers);
        }
    }

    INLINE u32 full() const { return barriers + 8 * slot; }
    INLINE u32 empty() const { return barriers + 8 * (SLOTS + slot); }
    INLINE void wait_full() const { barrier_wait(full(), parity); }
    INLINE void wait_empty() const { barrier_wait(empty(), parity ^ 1); }

    INLINE void advance() {
        if (++slot == SLOTS) slot = 0, parity ^= 1;
    }
};
