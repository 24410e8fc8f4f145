// The storer: one warp that readies each tile's epilogue, and sends its results on. Issuing a box takes long enough
// to leave the tensor cores idle, so the math warps leave that to this one.
//
// It shares the slabs with each warpgroup through a ring of one: full when they are free and the inputs have come,
// empty when the results are in them.
#pragma once
#include "epilogue.cuh"
#include "schedulers.cuh"

// With WHOLE_AXIS scales, BIAS is true and the bias may be null, which halves their variants.
template <class Loader, class Epilogue, bool BIAS> struct Storer {
    static constexpr int WARPGROUP_BYTES = Epilogue::SLABS * SLAB_BYTES, BIAS_BYTES = BIAS ? 4 * Loader::COLUMNS : 0;
    static constexpr int SMALL_BYTES = BIAS_BYTES + 2 * Ring<1>::BYTES;
    // Of each math warp. One is quicker, but each lane that has read the bias answers for itself.
    static constexpr int ARRIVING_LANES = BIAS ? 32 : VOICES;
    static_assert(BIAS || Loader::SCALES != WHOLE_AXIS);

    const typename Epilogue::Arguments& x;
    const Floats& bias;  // [groups, columns]; gated, [groups, 2 * columns]
    u32 slabs, small;

    INLINE bool has_bias() const { return Loader::SCALES == WHOLE_AXIS ? bias.data != nullptr : BIAS; }

    INLINE Ring<1> ring(int warpgroup) const { return {small + BIAS_BYTES + warpgroup * Ring<1>::BYTES}; }
    INLINE u32 slab(int warpgroup, int index) const { return slabs + warpgroup * WARPGROUP_BYTES + index * SLAB_BYTES; }

    INLINE void init() const {
        UNROLL for (int warpgroup = 0; warpgroup < 2; warpgroup++) ring(warpgroup).init(32, 4 * ARRIVING_LANES);
    }

    static INLINE Strip strip_of(const Tile& tile, int first, int most) {
        const int rows = tile.flags & Tile::IDLE ? 0 : tile.rows;
        return {tile.group, tile.out_row + first, min(rows - first, most), tile.column, bool(tile.flags & Tile::TAIL)};
    }

    // A box would spill into the next group, so the math warps write out a warpgroup's rows if they are fewer.
    static INLINE bool sends(const Tile& tile, int warpgroup) {
        return Epilogue::WRITING != BLEND && strip_of(tile, warpgroup * SLAB_ROWS, SLAB_ROWS).rows == SLAB_ROWS;
    }

    template <class Queue, class W> INLINE void run(Queue& queue, int columns, const W& work) const {
        Ring<1> rings[2] = {ring(0), ring(1)};
        for (Tile tile; queue.pop(tile);) {
            if constexpr (W::CHORES)
                if (tile.flags & Tile::CHORE) {
                    UNROLL for (Ring<1>& each : rings) barrier_arrive(each.full());
                    UNROLL for (Ring<1>& each : rings) each.advance(), each.wait_empty();
                    if (elected()) fence_global_boxes(), work.count_stored(tile);
                    __syncwarp();
                    continue;
                }
            if (has_bias()) load_bias(tile, columns);
            UNROLL for (int warpgroup = 0; warpgroup < 2; warpgroup++)
                prepare(tile, warpgroup, rings[warpgroup].full());
            UNROLL for (int round = 0; round < Epilogue::ROUNDS; round++)
                UNROLL for (int warpgroup = 0; warpgroup < 2; warpgroup++) {
                    rings[warpgroup].advance();
                    rings[warpgroup].wait_empty();
                    if (sends(tile, warpgroup) && elected()) send(tile, warpgroup, round);
                    __syncwarp();
                    if (round + 1 < Epilogue::ROUNDS) barrier_arrive(rings[warpgroup].full());
                }
            if constexpr (W::FLAGGED) {
                // What the math warps wrote themselves came before their arrival on the ring.
                if (!work.incoming && elected()) wait_boxes_written(), fence_global_boxes(), work.count_stored(tile);
                __syncwarp();
            }
        }
        if (elected()) wait_boxes_written();
    }

    INLINE void prepare(const Tile& tile, int warpgroup, u32 ready) const {
        const Strip strip = strip_of(tile, warpgroup * SLAB_ROWS, SLAB_ROWS);
        if (!elected()) {
            barrier_arrive(ready);
        } else {
            barrier_expect(ready, strip.rows > 0 ? Epilogue::INPUTS * SLAB_BYTES : 0);
            if constexpr (Epilogue::INPUTS > 0)
                ROLLED for (int i = 0; i < Epilogue::INPUTS && strip.rows > 0; i++) {
                    const Destination from = Epilogue::source(x, strip, i);
                    load_box<true>(slab(warpgroup, i), from.out.map, from.column, strip.row, from.matrix, ready);
                }
            // L2 does the adding, and is slow at it while it waits for memory.
            // Over a long tile it would not keep the sums.
            if (Epilogue::WRITING == ADD && tile.k_blocks <= 16 && strip.rows > 0)
                ROLLED for (int i = 0; i < Epilogue::ROUNDS * Epilogue::SLABS; i++) {
                    const Destination to = Epilogue::destination(x, strip, 0, i);
                    if (to.column < to.out.columns) prefetch_box(to.out.map, to.column, to.row(strip), to.matrix);
                }
        }
        __syncwarp();
    }

    INLINE void send(const Tile& tile, int warpgroup, int round) const {
        const Strip strip = strip_of(tile, warpgroup * SLAB_ROWS, SLAB_ROWS);
        UNROLL for (int i = 0; i < Epilogue::results(round); i++) {
            const Destination to = Epilogue::destination(x, strip, round, i);
            if (to.column >= to.out.columns) continue;
            const u32 from = slab(warpgroup, i);
            if constexpr (Epilogue::WRITING == ADD) add_box(to.out.map, to.column, to.row(strip), to.matrix, from);
            else store_box(to.out.map, to.column, to.row(strip), to.matrix, from);
            commit_boxes();
            // One box at a time lets the next tile's operands pass between them.
            if (Epilogue::ROUNDS == 1) wait_boxes_read<0>();
        }
        wait_boxes_read<0>();
    }

    INLINE void load_bias(const Tile& tile, int columns) const {
        _Pragma("unroll 4") for (int first = 0; first < Loader::COLUMNS; first += 32) {
            const int i = first + threadIdx.x % 32, half = Loader::GATED ? i / Loader::PASS_COLUMNS : 0;
            const int column = tile.column + i - half * Loader::PASS_COLUMNS;
            const bool present = column < columns && !(tile.flags & Tile::TAIL);
            store_shared(small + 4 * i, present ? bias.get(tile.group, i64(half) * columns + column) : 0.f);
        }
    }

    // Called by a math warp, once its ring is full.
    template <int COUNT> INLINE void add_bias(float (&total)[COUNT], float2 row_weights) const {
        UNROLL for (int j = 0; j < COUNT / 4; j++) {
            const float2 pair = load_shared<float2>(small + 4 * (8 * j + threadIdx.x % 4 * 2));
            UNROLL for (int i = 0; i < 4; i++)
                total[4 * j + i] = fmaf(pick(row_weights, i / 2), pick(pair, i % 2), total[4 * j + i]);
        }
    }
};
