// A warp fetches each tile's bias into shared memory, as fp32, while the mainloop runs.
#pragma once
#include "schedulers.cuh"

template <class Loader> struct Bias {
    static constexpr int BYTES = 4 * Loader::COLUMNS + Ring<1>::BYTES;
    const Floats& bias;  // [groups, columns]; gated, [groups, 2 * columns]
    u32 values;
    Ring<1> ring = {values + 4 * Loader::COLUMNS};

    INLINE void init(u32 math_warps) const { ring.init(32, math_warps); }

    INLINE void load(const Tile& tile, int columns) {
        ring.wait_empty();
        _Pragma("unroll 4") for (int first = 0; first < Loader::COLUMNS; first += 32) {
            const int i = first + threadIdx.x % 32;
            const int half = Loader::GATED ? i / Loader::PASS_COLUMNS : 0, column = tile.column + i - half * Loader::PASS_COLUMNS;
            const bool present = column < columns && !(tile.flags & Tile::TAIL);
            store_shared(values + 4 * i, present ? bias.get(tile.group, i64(half) * columns + column) : 0.f);
        }
        barrier_arrive(ring.full());
        ring.advance();
    }

    // Called by every math warp, for every tile.
    template <int COUNT> INLINE void add(float (&total)[COUNT], float upper_weight, float lower_weight) {
        ring.wait_full();
        UNROLL for (int j = 0; j < COUNT / 4; j++) {
            const float2 pair = load_shared<float2>(values + 4 * (8 * j + threadIdx.x % 4 * 2));
            UNROLL for (int i = 0; i < 4; i++)
                total[4 * j + i] = fmaf(i / 2 ? lower_weight : upper_weight, i % 2 ? pair.y : pair.x, total[4 * j + i]);
        }
        __syncwarp();
        if (threadIdx.x % 32 == 0) barrier_arrive(ring.empty());
        ring.advance();
    }
};
