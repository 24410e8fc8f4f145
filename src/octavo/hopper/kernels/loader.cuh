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
    int z_per_group, z_per_half, rows, box_rows;
    short x_per_k, z_per_k;
    int scale_shift;  // 2^scale_shift rows share a scale.

    // The map's x and z at a tile's first step, and at the step after.
    INLINE int2 start(const Tile& tile) const {
        return {tile.first_k * x_per_k, tile.first_k * z_per_k + tile.group * z_per_group};
    }
    INLINE int2 next(int2 at) const { return {at.x + x_per_k, at.y + z_per_k}; }

    INLINE const float* scales_of(const Tile& tile, int row) const {
        const i64 start = tile.group * scale_group_stride + tile.first_k * scale_k_stride;
        return scales + start + (row >> scale_shift) * scale_row_stride;
    }
};

// A tile is 128 rows by PASSES * PASS_COLUMNS. With GATED, its two passes are the same columns of two matrices.
// With COLUMN_SCALES each column of B has its own scale; without, each pass has one.
template <int PASSES_, int PASS_COLUMNS_, int STAGES, bool GATED_, bool COLUMN_SCALES_> struct Loader {
    static constexpr int PASSES = PASSES_, PASS_COLUMNS = PASS_COLUMNS_, COLUMNS = PASSES * PASS_COLUMNS;
    static constexpr bool GATED = GATED_, COLUMN_SCALES = COLUMN_SCALES_;
    static constexpr int A_BYTES = BLOCK * BLOCK, B_BYTES = COLUMNS * BLOCK, STAGE_BYTES = A_BYTES + B_BYTES;
    static constexpr int B_SCALES = COLUMN_SCALES ? COLUMNS : PASSES;
    static constexpr int SCALE_BYTES = 4 * (BLOCK + (B_SCALES + 3) / 4 * 4);
    static constexpr int OPERAND_BYTES = STAGES * STAGE_BYTES, SMALL_BYTES = STAGES * SCALE_BYTES + Ring<STAGES>::BYTES;

    struct Arguments { Operand a, b; };

    const Arguments& x;
    u32 operands, small;
    Ring<STAGES> ring = {small + STAGES * SCALE_BYTES};

    // A stage is full after one thread's boxes and a warp's words. Boxes may land in both CTAs, so both release it.
    INLINE void init(u32 math_warps) const { ring.init(1 + 32, 2 * math_warps); }

    // As the tensor cores count: in 16 bytes, from the start of this CTA's shared memory.
    INLINE u32 a_descriptor(int row) const {
        return (operands & 0x3FFFF) / 16 + row * (BLOCK / 16) + ring.slot * (STAGE_BYTES / 16);
    }
    INLINE u32 b_descriptor(int row) const { return a_descriptor(BLOCK + row); }
    // The scales of rows r and r + 8 lie side by side, since one thread needs both.
    INLINE u32 a_scale(int row) const {
        return small + ring.slot * SCALE_BYTES + 4 * (row / 16 * 16 + row % 8 * 2 + row / 8 % 2);
    }
    INLINE u32 b_scale(int index) const { return small + ring.slot * SCALE_BYTES + 4 * (BLOCK + index); }

    // The passes that have columns to work on.
    INLINE int passes(const Tile& tile) const { return GATED || x.b.rows - tile.column > PASS_COLUMNS ? PASSES : 1; }

    // One warp. The time from a stage's release to its first box counts against the stages' cover for latency, so each
    // way of sharing has a loop of its own. With one row of tiles, B is read only once, and need not stay in L2.
    INLINE void load_operands(const Tile& tile) {
        if (tile.flags & Tile::SHARES_B) load_steps<false, true, false>(tile);
        else if (!(tile.flags & Tile::SHARES_A)) load_steps<false, false, false>(tile);
        else if (x.a.rows > BLOCK) load_steps<true, false, false>(tile);
        else load_steps<true, false, true>(tile);
    }

    // Each operand comes in two halves. Where the cluster shares it, each CTA fetches one half for both.
    template <bool SHARES_A, bool SHARES_B, bool STREAMED> INLINE void load_steps(const Tile& tile) {
        const int a_halves = tile.rows > x.a.box_rows ? 2 : 1, b_halves = passes(tile) < PASSES ? 1 : 2;
        const int bytes = a_halves * x.a.box_rows * BLOCK + b_halves * B_BYTES / 2;
        int2 a = x.a.start(tile), b = x.b.start(tile);
        const auto fetch_a = [&](int half) {
            const int row = half * x.a.box_rows;
            if (half < a_halves) fetch<SHARES_A, false>(row, x.a.map, a.x, tile.a_row + row, a.y);
        };
        const auto fetch_b = [&](int half) {
            const int row = half * (COLUMNS / 2), y = tile.column + (GATED ? 0 : row);
            const int z = b.y + (GATED ? half * x.b.z_per_half : 0);
            if (half < b_halves) fetch<SHARES_B, STREAMED>(BLOCK + row, x.b.map, b.x, y, z);
        };
        ROLLED for (int k = 0; k < tile.k_blocks; k++, ring.advance(), a = x.a.next(a), b = x.b.next(b)) {
            ring.wait_empty();
            if (!elected()) continue;
            if constexpr (SHARES_B) fetch_b(blockIdx.x % 2);
            if constexpr (SHARES_A) fetch_a(blockIdx.x % 2);
            UNROLL for (int half = 0; half < 2; half++) {
                if constexpr (!SHARES_A) fetch_a(half);
                if constexpr (!SHARES_B) fetch_b(half);
            }
            barrier_expect(ring.full(), bytes);
        }
        __syncwarp();
    }

    template <bool SHARED, bool STREAMED>
    INLINE void fetch(int stage_row, const TensorMap& map, int x, int y, int z) const {
        const u32 to = operands + ring.slot * STAGE_BYTES + stage_row * BLOCK;
        if constexpr (SHARED) multicast_box(to, map, x, y, z, ring.full());
        else load_box<STREAMED>(to, map, x, y, z, ring.full());
    }

    // One warp. Word copies take any stride and any first row, which boxes would not.
    // Rows past an edge repeat the last.
    INLINE void load_scales(const Tile& tile) {
        constexpr int B_WORDS = (B_SCALES + 31) / 32;
        const int lane = threadIdx.x % 32;
        const float *a_from[4], *b_from[B_WORDS];
        UNROLL for (int i = 0; i < 4; i++)
            a_from[i] = x.a.scales_of(tile, tile.a_row + min(lane + 32 * i, tile.rows - 1));
        UNROLL for (int i = 0; i < B_WORDS; i++) {
            const int offset = COLUMN_SCALES ? lane + 32 * i : GATED ? 0 : lane % 2 * PASS_COLUMNS;
            b_from[i] = x.b.scales_of(tile, min(tile.column + offset, x.b.rows - 1));
            if constexpr (GATED) b_from[i] += lane % 2 * x.b.scale_half_stride;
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
        }
    }

    // Called by each math warp when it has read the stage. Lanes 0 and 1 tell one CTA each.
    INLINE void release() const {
        if (threadIdx.x % 32 < 2) remote_arrive(in_cta(ring.empty(), threadIdx.x % 2));
        hold_order();
    }
};
