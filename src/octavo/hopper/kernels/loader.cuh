// The loader fills a ring of stages, each with 128 bytes along K of both operands, and their scales.
//
// It does not prefetch into L2, which wins under 1% in a burst and loses as much at the power limit. Three stages of
// the widest tile barely cover L2's latency, but a fourth would take the room in which a tile's results are staged.
#pragma once
#include "ptx_mma.cuh"
#include "schedulers.cuh"

// Step k of group g starts at x = k * x_per_k and z = k * z_per_k + g * z_per_group of the map, which covers matrices
// stored by rows and by blocks alike. A block of 16-bit elements takes two steps. `Across`, x and y change places.
struct Operand {
    TensorMap map;
    const float* scales;  // Under WHOLE_AXIS, null counts as 1.
    i64 scale_group_stride, scale_row_stride, scale_k_stride;
    i64 scale_half_stride;  // This and z_per_half lead from a gate's weights to those of its up half.
    int z_per_group, z_per_half, rows, box_rows;
    short x_per_k, z_per_k;
    int scale_shift;  // 2^scale_shift rows share a scale.

    INLINE const float* scales_of(const Tile& tile, int row) const {
        const i64 start = tile.group * scale_group_stride + tile.first_k * scale_k_stride;
        return scales + start + (row >> scale_shift) * scale_row_stride;
    }
};

// Goes along K through an operand of type T.
template <class T> struct Cursor {
    const TensorMap& map;
    int x, z, x_per_k, z_per_k;

    static INLINE Cursor start(const Operand& o, const Tile& tile) {
        const int z = tile.group * o.z_per_group;
        if constexpr (sizeof(T) == 1)
            return {o.map, tile.first_k * o.x_per_k, z + tile.first_k * o.z_per_k, o.x_per_k, o.z_per_k};
        else return {o.map, -tile.zeros(), z + tile.first_k, BLOCK / 2, o.z_per_k};
    }

    INLINE void advance() {
        x += x_per_k;
        if constexpr (sizeof(T) == 1) z += z_per_k;
        else if (!Stored<T>::MN_MAJOR && z_per_k && x == BLOCK) x = 0, z++;
    }
};

// Where scales apply. At each step, to each pass of B or to each of its columns; or once, outside the sum.
enum Scales { BY_PASS, BY_COLUMN, WHOLE_AXIS };

// A tile is 128 rows by PASSES * PASS_COLUMNS. With GATED, its two passes are the same columns of two matrices.
template <int PASSES_, int PASS_COLUMNS_, int STAGES, bool GATED_, Scales SCALES_, class A_, class B_> struct Loader {
    using A = A_;
    using B = B_;
    static constexpr int PASSES = PASSES_, PASS_COLUMNS = PASS_COLUMNS_, COLUMNS = PASSES * PASS_COLUMNS;
    static constexpr Scales SCALES = SCALES_;
    static constexpr bool GATED = GATED_, COLUMN_SCALES = SCALES == BY_COLUMN;
    static constexpr int A_BYTES = BLOCK * BLOCK, B_BYTES = COLUMNS * BLOCK, STAGE_BYTES = A_BYTES + B_BYTES;
    static constexpr int B_SCALES = COLUMN_SCALES ? COLUMNS : PASSES;
    static constexpr int SCALE_BYTES = SCALES == WHOLE_AXIS ? 0 : 4 * (BLOCK + (B_SCALES + 3) / 4 * 4);
    static constexpr int OPERAND_BYTES = STAGES * STAGE_BYTES, SMALL_BYTES = STAGES * SCALE_BYTES + Ring<STAGES>::BYTES;
    static_assert(STAGES >= 2, "the mainloop holds one stage while it waits for the next");

    struct Arguments {
        Operand a, b;
        const Operand* members;  // If not null, each group's B, in global memory.

        INLINE bool listed(const Tile& tile) const { return members && tile.k_blocks; }
    };

    const Arguments& x;
    u32 operands, small;
    Ring<STAGES> ring = {small + STAGES * SCALE_BYTES};

    // A stage is full after one thread's boxes and a warp's words. Boxes may land in both CTAs, so both release it.
    INLINE void init(u32 math_warps) const { ring.init(SCALES == WHOLE_AXIS ? 1 : 1 + 32, 2 * math_warps * VOICES); }

    INLINE u32 stage() const { return operands + ring.slot * STAGE_BYTES; }

    // As the tensor cores count: in 16 bytes, from the start of this CTA's shared memory.
    template <class T> INLINE u32 descriptor(int stage_row) const {
        const u32 first = (operands & 0x3FFFF) / 16 + (Stored<T>::MN_MAJOR ? NEXT_64_LINES : 0);
        return first + stage_row * (BLOCK / 16) + ring.slot * (STAGE_BYTES / 16);
    }

    // Starts the stage's four MMAs for 64 rows by N columns.
    template <int N> INLINE void multiply(float* sums, int row, int column, bool keep) const {
        constexpr int A_STEP = Stored<A>::MN_MAJOR ? 128 : 2, B_STEP = Stored<B>::MN_MAJOR ? 128 : 2;
        const u32 a = descriptor<A>(row), b = descriptor<B>(BLOCK + column);
        pin<N / 2>(sums);
        mma_begin();
        UNROLL for (int j = 0; j < 4; j++) mma<N, A, B>(sums, a + A_STEP * j, b + B_STEP * j, keep || j);
        mma_commit();
    }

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
        Cursor<A> a = Cursor<A>::start(x.a, tile);
        Cursor<B> b = x.listed(tile) ? Cursor<B>::start(x.members[tile.group], tile) : Cursor<B>::start(x.b, tile);
        const auto fetch_a = [&](int half) {
            const int row = half * x.a.box_rows;
            if (half < a_halves) fetch<SHARES_A, false, BLOCK / 2>(row, a, tile.a_row + row, 0);
        };
        const auto fetch_b = [&](int half) {
            const int row = half * (COLUMNS / 2), line = tile.column + (GATED ? 0 : row);
            const int on = GATED ? half * x.b.z_per_half : 0;
            if (half < b_halves) fetch<SHARES_B, STREAMED, COLUMNS / 2>(BLOCK + row, b, line, on);
        };
        ROLLED for (int k = 0; k < tile.k_blocks; k++, ring.advance(), a.advance(), b.advance()) {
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

    // Fetches half an operand, `on` matrices past the cursor's. `Across`, that is a box for each 64 of its LINES.
    template <bool SHARED, bool STREAMED, int LINES, class T>
    INLINE void fetch(int stage_row, const Cursor<T>& at, int line, int on) const {
        constexpr bool MN_MAJOR = Stored<T>::MN_MAJOR;
        static_assert(!MN_MAJOR || LINES % 64 == 0);
        UNROLL for (int first = 0; first < (MN_MAJOR ? LINES : 1); first += 64) {
            const u32 to = stage() + (stage_row + first) * BLOCK;
            const int x = MN_MAJOR ? line + first : at.x, y = MN_MAJOR ? at.x : line;
            if constexpr (SHARED) multicast_box(to, at.map, x, y, at.z + on, ring.full());
            else load_box<STREAMED>(to, at.map, x, y, at.z + on, ring.full());
        }
    }

    // One warp. Word copies take any stride and any first row, which boxes would not.
    // Rows past an edge repeat the last.
    INLINE void load_scales(const Tile& tile) {
        constexpr int B_WORDS = (B_SCALES + 31) / 32;
        const int lane = threadIdx.x % 32;
        const Operand& b = x.listed(tile) ? x.members[tile.group] : x.b;
        const i64 b_stride = b.scale_k_stride;
        const float *a_from[4], *b_from[B_WORDS];
        UNROLL for (int i = 0; i < 4; i++)
            a_from[i] = x.a.scales_of(tile, tile.a_row + min(lane + 32 * i, tile.rows - 1));
        UNROLL for (int i = 0; i < B_WORDS; i++) {
            const int offset = COLUMN_SCALES ? lane + 32 * i : GATED ? 0 : lane % 2 * PASS_COLUMNS;
            b_from[i] = b.scales_of(tile, min(tile.column + offset, x.b.rows - 1));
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
                b_from[i] += b_stride;
            }
            arrive_after_words(ring.full());
        }
    }

    // Called by each math warp when it has read the stage. Lanes 0 and 1 tell one CTA each.
    INLINE void release() const {
        if (VOICES > 1) barrier_arrive(ring.empty()), remote_arrive(in_cta(ring.empty(), ~blockIdx.x % 2));
        else if (threadIdx.x % 32 < 2) remote_arrive(in_cta(ring.empty(), threadIdx.x % 2));
        hold_order();
    }
};
