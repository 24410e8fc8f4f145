// A few rows of BF16 times block-scaled weights, which stay packed until they are in registers. Its time is that of
// reading the weights once.
//
// A CTA takes up to 64 lines of weights and ROWS rows, through all of K in steps of 256. Each stage of the ring has a
// loader warp of its own, so that every stage's scales are in flight at once. Each of the eight math warps takes 32 of
// a step's K, with the weights as the MMA's tall operand, and their sums are added in the order of the warps. Neither
// order depends on the number of rows or on the tile.
//
// Shared memory: the stages, each of weights and activations in swizzled boxes, and BF16 scales [2, BLOCKS, 8, 4];
// then sums [8 warps, 16 rows, lines]; then barriers.
#pragma once
#include "few_rows_decode.cuh"
#include "groups.cuh"
#include "ptx_flags.cuh"
#include "ring.cuh"

// A step has at most BLOCKS scales for each line.
template <bool FP4, bool POWERS, int BLOCKS, int ROWS, int STAGES> struct FewRows {
    using Decode = Decoder<FP4, POWERS>;
    static constexpr int MATH_WARPS = 8, LINES = 64, STEP = 256, ROUND_ROWS = 16;
    static constexpr int WEIGHT_BOXES = FP4 ? 1 : 2, ROW_BOXES = 4;
    static constexpr int ACTIVATIONS = WEIGHT_BOXES * LINES * 128, SCALES = ACTIVATIONS + ROW_BOXES * ROWS * 128;
    static constexpr int STAGE_BYTES = SCALES + BLOCKS * LINES * 2;
    // The padding puts the four rows that a warp stores at once in different banks.
    static constexpr int ROW_BYTES = (LINES + 8) * 4, WARP_BYTES = ROUND_ROWS * ROW_BYTES;
    static constexpr int SUMS = STAGES * STAGE_BYTES, BARRIERS = SUMS + MATH_WARPS * WARP_BYTES;
    static constexpr int SHARED_BYTES = BARRIERS + Ring<STAGES>::BYTES + Ring<1>::BYTES;

    struct Arguments {
        TensorMap activations, weights;
        const u8* scales;
        i64 scales_per_group, scales_per_line, scales_per_block;
        Floats out, bias;                   // [M, N] and [groups, N].
        Floats row_factors, group_factors;  // Further factors on alpha, [M] and [groups], unless null.
        Groups groups;                      // Its `rows` is M, even where there are no groups.
        float alpha, beta;
        int lines, tile_lines, line_tiles, box_rows, steps, blocks;
        int block_shift, line_shift;        // A scale covers 2^block_shift of K, in 2^line_shift lines.
        int streamed;                       // Whether the weights are read only once, and may leave L2 first.
        int leaves_sms;                     // Whether some SMs are to stay free for other streams.
    };

    struct Tile { int group, row, rows, line, steps; };
    using Totals = float[ROWS / 8][LINES / 16][4];

    static INLINE void run(const Arguments& x) {
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
        Ring<STAGES> ring = {dynamic_shared() + BARRIERS};
        Ring<1> sums = {ring.barriers + ring.BYTES};
        if (threadIdx.x == 0) {
            // Each lane answers for its own accesses.
            ring.init(1 + 32, 32 * MATH_WARPS);
            sums.init(32 * MATH_WARPS, 32 * MATH_WARPS);
            publish_barriers();
        } else if (threadIdx.x == 32) {
            prefetch_map(x.weights);
            prefetch_map(x.activations);
        }
        __syncthreads();
        if (x.leaves_sms) follow_and_hold_next_kernel();
        else follow_previous_kernel();

        if (warp >= MATH_WARPS) {
            int step = ring.slot = warp - MATH_WARPS;
            each_tile(x, [&](const Tile& tile) {
                ROLLED for (; step < tile.steps; step += STAGES, ring.parity ^= 1) load(x, tile, step, ring);
                step -= tile.steps;
            });
        } else {
            each_tile(x, [&](const Tile& tile) {
                const Finish finish{x, tile};
                Totals totals = {};
                ROLLED for (int step = 0; step < tile.steps; step++, ring.advance()) multiply(x, warp, ring, totals);
                ROLLED for (int row = 0; row < tile.rows; row += ROUND_ROWS, sums.advance()) {
                    share(warp, sums, totals);
                    finish.write(row, sums);
                }
            });
        }
    }

    // The rows of a group go in turn to one CTA, which then finds their weights in L2. The tail's tiles have no steps.
    template <class Visit> static INLINE void each_tile(const Arguments& x, Visit visit) {
        const Groups& groups = x.groups;
        const Span tail = groups.table ? groups.spans()[groups.count] : Span{0, 0, 1, 0};
        const u32 across = x.line_tiles;
        ROLLED for (u32 index = blockIdx.x; index < (tail.first_block + tail.blocks) * across; index += gridDim.x) {
            const int block = index / across, line = index % across * x.tile_lines;
            const auto [group, first, rows, _] = groups.table ? groups.blocks()[block] : RowBlock{0, 0, groups.rows};
            ROLLED for (int row = 0; row < rows; row += ROWS)
                visit({group, first + row, min(rows - row, ROWS), line, block < tail.first_block ? x.steps : 0});
        }
    }

    // Where, in a stage, a block has the scales of lines g, g + 8, g + 16 and g + 24 of one half of the tile.
    static INLINE u32 scales_at(int half, int block, int g) {
        return SCALES + ((half * BLOCKS + block) * 8 + g) * 8;
    }

    // TMA fills in zeros past K, and the last line and block lend their scales to those past the edge.
    static INLINE void load(const Arguments& x, const Tile& tile, int step, const Ring<STAGES>& ring) {
        const u32 stage = dynamic_shared() + ring.slot * STAGE_BYTES;
        ring.wait_empty();
        if (elected()) {
            barrier_expect(ring.full(), (WEIGHT_BOXES * x.tile_lines + ROW_BOXES * x.box_rows) * 128);
            UNROLL for (int box = 0; box < WEIGHT_BOXES; box++) {
                const u32 to = stage + box * LINES * 128, byte = (step * WEIGHT_BOXES + box) * 128;
                if (x.streamed) load_box<true>(to, x.weights, byte, tile.line, tile.group, ring.full());
                else load_box<false>(to, x.weights, byte, tile.line, tile.group, ring.full());
            }
            UNROLL for (int box = 0; box < ROW_BOXES; box++) {
                const u32 to = stage + ACTIVATIONS + box * ROWS * 128;
                load_box<false>(to, x.activations, step * STEP + box * 64, tile.row, 0, ring.full());
            }
        }
        __syncwarp();

        const int g = threadIdx.x % 8, first_block = threadIdx.x % 32 / 8;
        const int last_line = min(tile.line + x.tile_lines, x.lines) - 1;
        u32 codes[BLOCKS / 4][8];
        UNROLL for (int i = 0; i < 8; i++) {
            const i64 line = min(tile.line + 8 * i + g, last_line) >> x.line_shift;
            const u8* scales = x.scales + tile.group * x.scales_per_group + line * x.scales_per_line;
            UNROLL for (int pass = 0; pass < BLOCKS / 4; pass++) {
                const i64 block = min((step * STEP >> x.block_shift) + first_block + 4 * pass, x.blocks - 1);
                codes[pass][i] = scales[block * x.scales_per_block];
            }
        }
        UNROLL for (int pass = 0; pass < BLOCKS / 4; pass++)
            UNROLL for (int half = 0; half < 2; half++) {
                const u32* four = codes[pass] + 4 * half;
                const float2 factors = {__uint_as_float(Decode::factors(four[0], four[1])),
                                        __uint_as_float(Decode::factors(four[2], four[3]))};
                store_shared(stage + scales_at(half, first_block + 4 * pass, g), factors);
            }
        barrier_arrive(ring.full());
    }

    // Lane 4g + t takes eight of K, from lines g + 8i. Lines and rows that were not loaded reach no sum that is kept.
    static INLINE void multiply(const Arguments& x, int warp, const Ring<STAGES>& ring, Totals& totals) {
        const int g = threadIdx.x % 32 / 4, k = warp * 32 + threadIdx.x % 4 * 8;
        const u32 stage = dynamic_shared() + ring.slot * STAGE_BYTES;
        const auto in_boxes = [](int box_rows, int row, int byte) {
            return (byte / 128 * box_rows + row) * 128 + (byte % 128 ^ row * 16);
        };
        typename Decode::Codes codes[8];
        uint2 factors[2];
        uint4 rows[ROWS / 8];
        ring.wait_full();
        UNROLL for (int i = 0; i < 8; i++)
            codes[i] = load_shared<typename Decode::Codes>(stage + i * 1024 + in_boxes(LINES, g, FP4 ? k / 2 : k));
        UNROLL for (int half = 0; half < 2; half++)
            factors[half] = load_shared<uint2>(stage + scales_at(half, k >> x.block_shift, g));
        // The MMA's neighbouring columns are rows four apart, which the swizzle puts in different banks.
        UNROLL for (int j = 0; j < ROWS / 8; j++)
            rows[j] = load_shared<uint4>(stage + ACTIVATIONS + j * 1024 + in_boxes(ROWS, g / 2 + g % 2 * 4, 2 * k));
        // An arrival alone does not keep the next boxes behind these loads.
        fence_for_boxes();
        barrier_arrive(ring.empty());

        UNROLL for (int j = 0; j < ROWS / 8; j++) rows[j] = Decode::paired(rows[j]);
        UNROLL for (int i = 0; i < LINES / 16; i++) {
            if (i == 2 && x.tile_lines <= LINES / 2) break;
            const u32 pair = i % 2 ? factors[i / 2].y : factors[i / 2].x;
            u32 upper[4], lower[4];
            Decode::weights(codes[2 * i], u16(pair), upper);
            Decode::weights(codes[2 * i + 1], u16(pair >> 16), lower);
            UNROLL for (int j = 0; j < ROWS / 8; j++) {
                warp_mma(totals[j][i], {upper[0], lower[0], upper[1], lower[1]}, {rows[j].x, rows[j].y});
                warp_mma(totals[j][i], {upper[2], lower[2], upper[3], lower[3]}, {rows[j].z, rows[j].w});
            }
        }
    }

    // Hands the first 16 rows' sums to all math warps. Later rows move down, so that the rounds need no unrolling.
    static INLINE void share(int warp, const Ring<1>& sums, Totals& totals) {
        const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        const u32 own = dynamic_shared() + SUMS + warp * WARP_BYTES + t * ROW_BYTES + g * 4;
        sums.wait_empty();
        UNROLL for (int j = 0; j < ROUND_ROWS / 8; j++)
            UNROLL for (int i = 0; i < LINES / 16; i++)
                UNROLL for (int c = 0; c < 4; c++) {
                    store_shared(own + (8 * j + c % 2 * 4) * ROW_BYTES + (16 * i + c / 2 * 8) * 4, totals[j][i][c]);
                    if constexpr (ROWS > ROUND_ROWS) totals[j][i][c] = totals[j + ROUND_ROWS / 8][i][c];
                }
        barrier_arrive(sums.full());
    }

    // A thread's column of the output. It is made before the mainloop, which then hides the latency of its loads.
    struct Finish {
        const Arguments& x;
        const Tile& tile;
        int line = threadIdx.x % LINES, column = tile.line + line;
        bool exists = line < x.tile_lines && column < x.lines, live = exists && tile.steps;
        float bias = live && x.bias.data ? x.bias.get(tile.group, column) : 0;
        float factor = live && x.group_factors.data ? x.group_factors.get(0, tile.group) : 1;
        float alpha = x.groups.table ? x.alpha * *x.groups.guard() : x.alpha;

        INLINE void write(int first, const Ring<1>& sums) const {
            const int rows = exists ? min(tile.rows - first, ROUND_ROWS) : 0;
            sums.wait_full();
            ROLLED for (int r = threadIdx.x / LINES; r < rows; r += MATH_WARPS * 32 / LINES) {
                const int row = tile.row + first + r;
                float sum = 0;
                UNROLL for (int warp = 0; warp < MATH_WARPS; warp++)
                    sum += load_shared<float>(dynamic_shared() + SUMS + warp * WARP_BYTES + r * ROW_BYTES + line * 4);
                sum = sum * factor * Decode::LEFT_OVER;
                if (live && x.row_factors.data) sum *= x.row_factors.get(0, row);
                float value = fmaf(alpha, sum, bias);
                if (x.beta != 0) value = fmaf(x.beta, x.out.get(row, column), value);
                x.out.set(row, column, value);
            }
            barrier_arrive(sums.empty());
            __syncwarp();
        }
    };

    static_assert(ROWS == ROUND_ROWS || ROWS == 2 * ROUND_ROWS);
};
