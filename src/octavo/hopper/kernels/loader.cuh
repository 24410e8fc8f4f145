// The loader fills a ring of stages, each with 128 along K of both operands and their scales.
#pragma once
#include "schedulers.cuh"

// An E4M3 operand whose reduced axis is contiguous. Block k of group g starts at x = k * x_per_k and
// z = k * z_per_k + g * z_per_group of its map, which covers matrices stored by rows and by blocks alike.
struct Operand {
    TensorMap map;
    const float* scales;
    i64 scale_group_stride, scale_row_stride, scale_k_stride;
    i64 scale_half_stride;  // This and z_per_half lead from a gate's weights to those of its up half.
    int z_per_group, z_per_half, rows;
    short x_per_k, z_per_k, box_rows;
    short scale_shift;  // 2^scale_shift rows share a scale.
    short streamed;     // Whether no tile comes back for what another has read.

    INLINE const float* scales_of(const Tile& tile, int row) const {
        return scales + tile.group * scale_group_stride + (row >> scale_shift) * scale_row_stride + tile.first_k * scale_k_stride;
    }
};

// A tile is 128 rows by PASSES * PASS_COLUMNS. With GATED, its two passes are the same columns of two matrices.
// With COLUMN_SCALES each column of B has its own scale; without, each pass has one.
template <int PASSES_, int PASS_COLUMNS_, int STAGES, bool GATED_, bool COLUMN_SCALES_> struct Loader {
    static constexpr int PASSES = PASSES_, PASS_COLUMNS = PASS_COLUMNS_, COLUMNS = PASSES * PASS_COLUMNS;
    static constexpr bool GATED = GATED_, COLUMN_SCALES = COLUMN_SCALES_;
    static constexpr int A_BYTES = BLOCK * BLOCK, B_BYTES = COLUMNS * BLOCK, STAGE_BYTES = A_BYTES + B_BYTES;
    static constexpr int B_SCALES = COLUMN_SCALES ? COLUMNS : PASSES, SCALE_BYTES = 4 * (BLOCK + (B_SCALES + 3) / 4 * 4);
    static constexpr int OPERAND_BYTES = STAGES * STAGE_BYTES, SMALL_BYTES = STAGES * SCALE_BYTES + Ring<STAGES>::BYTES;

    struct Arguments { Operand a, b; };

    const Arguments& x;
    u32 operands, small;
    Ring<STAGES> ring = {small + STAGES * SCALE_BYTES};
    // Lanes 0 and 1 release a stage in one CTA each. The shuffle stops the compiler from working this out in the mainloop.
    u32 first_empty = __shfl_xor_sync(ALL_LANES, in_cta(ring.empty(), threadIdx.x % 2), 2);

    // A stage is full after one thread's boxes and a warp's words. Boxes may land in both CTAs, so both release it.
    INLINE void init(u32 math_warps) const { ring.init(1 + 32, 2 * math_warps); }

    INLINE u32 stage() const { return operands + ring.slot * STAGE_BYTES; }
    // As the tensor cores count: in 16 bytes, from the start of this CTA's shared memory.
    INLINE u32 a_descriptor(int row) const { return (operands & 0x3FFFF) / 16 + row * (BLOCK / 16) + ring.slot * (STAGE_BYTES / 16); }
    INLINE u32 b_descriptor(int row) const { return a_descriptor(BLOCK + row); }
    // The scales of rows r and r + 8 lie side by side, since one thread needs both.
    INLINE u32 a_scale(int row) const { return small + ring.slot * SCALE_BYTES + 4 * (row / 16 * 16 + row % 8 * 2 + row / 8 % 2); }
    INLINE u32 b_scale(int index) const { return small + ring.slot * SCALE_BYTES + 4 * (BLOCK + index); }

    // The passes that have columns to work on.
    INLINE int passes(const Tile& tile) const { return GATED || x.b.rows - tile.column > PASS_COLUMNS ? PASSES : 1; }

    // One warp. Each operand comes in two halves; where the cluster shares it, each CTA fetches one half for both.
    INLINE void load_operands(const Tile& tile) {
        const int rank = blockIdx.x % 2, a_halves = tile.rows > x.a.box_rows ? 2 : 1, b_halves = passes(tile) < PASSES ? 1 : 2;
        ROLLED for (int k = tile.first_k; k < tile.first_k + tile.k_blocks; k++, ring.advance()) {
            const auto fetch = [&](const Operand& from, u32 to, int row, int z, int half, bool shared) {
                const u64 policy = cache_policy(from.streamed);
                z += k * from.z_per_k + tile.group * from.z_per_group;
                if (!shared) load_box(to, from.map, k * from.x_per_k, row, z, ring.full(), policy);
                else if (half == rank) multicast_box(to, from.map, k * from.x_per_k, row, z, ring.full(), policy);
            };
            ring.wait_empty();
            if (!elected()) continue;
            barrier_expect(ring.full(), a_halves * x.a.box_rows * BLOCK + b_halves * B_BYTES / 2);
            UNROLL for (int half = 0; half < 2; half++) {
                const int a_row = half * x.a.box_rows, b_row = half * COLUMNS / 2;
                if (half < b_halves)
                    fetch(x.b, stage() + A_BYTES + b_row * BLOCK, tile.column + (GATED ? 0 : b_row), GATED ? half * x.b.z_per_half : 0,
                          half, tile.flags & Tile::SHARES_B);
                if (half < a_halves) fetch(x.a, stage() + a_row * BLOCK, tile.a_row + a_row, 0, half, tile.flags & Tile::SHARES_A);
            }
        }
    }

    // One warp. Word copies take any stride and any first row, which boxes would not. Rows past an edge repeat the last.
    // `near_end()` is called a few steps before the tile's last.
    template <class Hook> INLINE void load_scales(const Tile& tile, Hook near_end) {
        constexpr int B_WORDS = (B_SCALES + 31) / 32;
        const int lane = threadIdx.x % 32;
        const float *a_from[4], *b_from[B_WORDS];
        UNROLL for (int i = 0; i < 4; i++) a_from[i] = x.a.scales_of(tile, tile.a_row + min(lane + 32 * i, tile.rows - 1));
        UNROLL for (int i = 0; i < B_WORDS; i++) {
            const int offset = COLUMN_SCALES ? lane + 32 * i : GATED ? 0 : lane % 2 * PASS_COLUMNS;
            b_from[i] = x.b.scales_of(tile, min(tile.column + offset, x.b.rows - 1)) + (GATED ? lane % 2 * x.b.scale_half_stride : 0);
        }
        ROLLED for (int k = 0; k < tile.k_blocks; k++, ring.advance()) {
            ring.wait_empty();
            UNROLL for (int i = 0; i < 4; i++) {
                copy_word(a_scale(lane) + 4 * 32 * i, a_from[i]);
                a_from[i] += x.a.scale_k_stride;
            }
            UNROLL for (int i = 0; i < B_WORDS; i++) {
                if (lane < B_SCALES) copy_word(b_scale(lane + 32 * i), b_from[i]);
                b_from[i] += x.b.scale_k_stride;
            }
            arrive_after_words(ring.full());
            if (k == max(tile.k_blocks - 4, 0)) near_end();
        }
    }

    // Called by each math warp when it has read the stage.
    INLINE void release() const {
        if (threadIdx.x % 32 < 2) remote_arrive(first_empty + 8 * ring.slot);
        hold_order();
    }
};
