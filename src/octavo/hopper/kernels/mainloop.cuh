// The mainloop: one warpgroup reduces 64 rows of a tile over K.
//
// FP8 tensor cores keep only about 14 bits of a sum. So each 128 of K goes into a scratch accumulator, which is then
// scaled and added to the fp32 total; meanwhile the other warpgroup has the tensor cores.
//
// FAST leaves the whole sum in the tensor cores, in units of the current block's scale, and changes units between blocks.
#pragma once
#include "loader.cuh"

template <class Loader, bool FAST> struct Mainloop {
    static constexpr int PER_PASS = Loader::PASS_COLUMNS / 2, VALUES = Loader::PASSES * PER_PASS;
    static_assert(!(FAST && Loader::COLUMN_SCALES));

    Loader& loader;
    int warpgroup, row;  // `row` is the first of the thread's two, in the tile.

    // `before(k)` runs ahead of each step. A warpgroup with no rows only lets the stages go by.
    template <class Hook> INLINE void run(float (&total)[VALUES], const Tile& tile, bool has_rows, Hook before) {
        if (!has_rows) {
            ROLLED for (int k = 0; k < tile.k_blocks; k++, loader.ring.advance()) {
                loader.ring.wait_full();
                __syncwarp();
                loader.release(loader.ring.empty());
            }
        } else if (Loader::PASSES == 1 || loader.passes(tile) == Loader::PASSES) {
            reduce<Loader::PASSES>(total, tile.k_blocks, before);
        } else {
            reduce<1>(total, tile.k_blocks, before);
        }
    }

    template <int PASSES, class Hook> INLINE void reduce(float* total, int k_blocks, Hook before) {
        float units[PASSES][2] = {};
        bool arrived = false;
        ROLLED for (int k = 0; k < k_blocks; k++) {
            before(k);
            if (!arrived) loader.ring.wait_full();
            const Loader stage = loader;
            loader.ring.advance();
            if constexpr (FAST) {
                rescale<PASSES>(total, units, stage);
                start<PASSES * Loader::PASS_COLUMNS>(total, stage, 0, true);
                arrived = loader.ring.is_full();
                finish<PASSES * PER_PASS>(total);
                loader.release(stage.ring.empty());
            }
            float2 scales[PASSES];
            UNROLL for (int pass = 0; pass < (FAST ? 0 : PASSES); pass++) {
                const bool last = pass == PASSES - 1;
                float scratch[PER_PASS];
                start<Loader::PASS_COLUMNS>(scratch, stage, pass, false);
                // These wait on shared memory, so they go where the warp would be idle.
                if (pass == 0) read_scales<PASSES>(scales, stage);
                if (last) arrived = loader.ring.is_full();
                finish<PER_PASS>(scratch);
                if (last && !Loader::COLUMN_SCALES) loader.release(stage.ring.empty());
                promote(total + pass * PER_PASS, scratch, scales[pass], stage, pass);
            }
            if constexpr (Loader::COLUMN_SCALES) {
                __syncwarp();
                loader.release(stage.ring.empty());
            }
        }
        if constexpr (FAST) UNROLL for (int i = 0; i < PASSES * PER_PASS; i++) total[i] *= units[i / PER_PASS][i / 2 % 2];
    }

    template <int COLUMNS> INLINE void start(float* sums, const Loader& stage, int pass, bool keep) const {
        const u32 a = descriptor(stage.a() + warpgroup * 64 * BLOCK), b = descriptor(stage.b() + pass * COLUMNS * BLOCK);
        pin<COLUMNS / 2>(sums);
        mma_begin();
        UNROLL for (int j = 0; j < 4; j++) mma<COLUMNS>(sums, a + 2 * j, b + 2 * j, keep || j);
        mma_commit();
    }

    template <int COUNT> static INLINE void finish(float* sums) {
        mma_wait();
        pin<COUNT>(sums);
    }

    static INLINE u32 descriptor(u32 address) { return (address & 0x3FFFF) / 16; }

    template <int PASSES> INLINE void read_scales(float2 (&scales)[PASSES], const Loader& stage) const {
        const float2 rows = load_shared<float2>(stage.a_scale(row));
        const float2 columns = Loader::COLUMN_SCALES ? float2{1, 1} : load_shared<float2>(stage.b_scale(0));
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            const float column = pass ? columns.y : columns.x;
            scales[pass] = {rows.x * column, rows.y * column};
        }
    }

    static INLINE void promote(float* total, const float* scratch, float2 rows, const Loader& stage, int pass) {
        UNROLL for (int j = 0; j < PER_PASS / 4; j++) {
            float2 columns = {1, 1};
            if constexpr (Loader::COLUMN_SCALES)
                columns = load_shared<float2>(stage.b_scale(pass * Loader::PASS_COLUMNS + 8 * j + threadIdx.x % 4 * 2));
            UNROLL for (int i = 0; i < 4; i++) {
                const float scale = (i / 2 ? rows.y : rows.x) * (i % 2 ? columns.y : columns.x);
                total[4 * j + i] = fmaf(scratch[4 * j + i], scale, total[4 * j + i]);
            }
        }
    }

    template <int PASSES> INLINE void rescale(float* total, float (&units)[PASSES][2], const Loader& stage) const {
        float2 scales[PASSES];
        read_scales<PASSES>(scales, stage);
        UNROLL for (int pass = 0; pass < PASSES; pass++)
            UNROLL for (int r = 0; r < 2; r++) {
                const float scale = r ? scales[pass].y : scales[pass].x;
                const float unit = fabsf(scale) < 0x1p-126f ? 0x1p-126f : scale, ratio = units[pass][r] * fast_reciprocal(unit);
                units[pass][r] = unit;
                UNROLL for (int i = 0; i < PER_PASS / 2; i++) total[pass * PER_PASS + i / 2 * 4 + 2 * r + i % 2] *= ratio;
            }
    }
};
