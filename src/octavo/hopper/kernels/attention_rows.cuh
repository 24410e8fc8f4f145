// What a math warp does with its 16 rows of a job. A thread has two of them: `mma` says which values of each.
#pragma once
#include "attention_jobs.cuh"
#include "numbers.cuh"
#include "ptx_attention.cuh"

constexpr float LOG2_E = 1.442695041f;

INLINE float infinity() { return __uint_as_float(0x7F800000); }

// In a tile, the first of the thread's rows. The other is 8 on.
INLINE int thread_row(int warp) { return 16 * warp + threadIdx.x % 32 / 4; }

// The descriptor of a tile whose columns are reduced, and of one whose ROWS rows are.
INLINE u32 by_columns(u32 tile) { return (tile & 0x3FFFF) / 16; }
template <int ROWS> INLINE u32 by_rows(u32 tile) { return by_columns(tile) + ROWS / 64 * NEXT_64_LINES; }

// Starts d[64, STEP] = the warpgroup's rows of `own` times `streamed` transposed. Their first HELD columns are `held`.
template <class T, int STEP, int WIDTH, int HELD = 0>
INLINE void start_scores(float* d, u32 own, int warp, u32 streamed, u32* held = nullptr) {
    const u32 a = by_columns(own + warp / 4 * 64 * 128), b = by_columns(streamed);
    pin_pairs<HELD / 4>(held);
    mma_begin();
    UNROLL for (int k = 0; k < WIDTH / 16; k++) {
        const u32 columns = b + k / 4 * STEP * 8 + k % 4 * 2;
        if (k < HELD / 16) mma_held<STEP, T>(d, held + 4 * k, columns, k > 0);
        else mma<STEP, T, T>(d, a + k / 4 * BLOCK * 8 + k % 4 * 2, columns, k > 0);
    }
    mma_commit();
}

// Reads the first WIDTH columns of the warp's rows, which then cost the MMAs none of shared memory's bandwidth.
template <int WIDTH> INLINE void hold_rows(u32* held, u32 own, int warp) {
    const u32 row = own + thread_row(warp) * 128 + threadIdx.x % 4 * 4;
    UNROLL for (int i = 0; i < WIDTH / 4; i++)
        held[i] = load_shared<u32>(row + i / 16 * BLOCK * 128 + i % 2 * 1024 + (i / 2 ^ threadIdx.x / 4) % 8 * 16);
}

// Starts d[64, WIDTH] += pairs[64, STEP] times `streamed`.
template <class T, int STEP, int WIDTH> INLINE void start_sums(float* d, u32* pairs, u32 streamed) {
    const u32 b = by_rows<STEP>(streamed);
    pin<WIDTH / 2>(d), pin_pairs<STEP / 4>(pairs);
    mma_begin();
    UNROLL for (int slab = 0; slab < WIDTH / 64; slab += 2)
        UNROLL for (int k = 0; k < STEP / 16; k++) {
            const u32 rows = b + slab * STEP * 8 + k * 128;
            if (slab + 1 < WIDTH / 64) mma_held<128, MnMajor<T>>(d + 32 * slab, pairs + 4 * k, rows);
            else mma_held<64, MnMajor<T>>(d + 32 * slab, pairs + 4 * k, rows);
        }
    mma_commit();
}

template <class T, int STEP> INLINE void pack_scores(u32* pairs, const float* scores) {
    UNROLL for (int i = 0; i < STEP / 4; i++) pairs[i] = pack<T>(scores[2 * i], scores[2 * i + 1]);
}

// Caps the products of the step that starts at `column`, and hides those that do not meet. Most steps need neither.
template <int STEP> INLINE void shape_scores(float* scores, const Job& job, int warp, int column, float squeeze) {
    // The hardware's tanh has 11 bits, and a cap of 50 would multiply its error.
    if (squeeze != 0) {
        UNROLL for (int i = 0; i < STEP / 2; i++)
            scores[i] = fmaf(-2, fast_reciprocal(1 + fast_exp2(2 * LOG2_E * squeeze * scores[i])), 1);
    }
    const int top = job.row + 16 * warp;
    if (top >= 0 && column >= max(top + 15 + job.low, 0) && column + STEP - 1 <= top + job.high) return;
    // A bit for each of the thread's columns that lie before `end`.
    const auto before = [column](int end) {
        const int past = min(max(end - column - int(threadIdx.x % 4 * 2), 0), 128);
        return u32((u64(1) << (past / 8 * 2 + min(past % 8, 2))) - 1);
    };
    UNROLL for (int r = 0; r < 2; r++) {
        const int row = job.row + thread_row(warp) + 8 * r;
        const u32 seen = before(row < 0 ? column : row + job.high + 1) & ~before(max(row + job.low, 0));
        UNROLL for (int i = 0; i < STEP / 4; i++)
            if (!(seen >> i & 1)) scores[i / 2 * 4 + 2 * r + i % 2] = -infinity();
    }
}

// Heads of whole blocks in E4M3, as the next GEMM reads them: data [lines, columns], and scales [blocks, lines].
struct HeadBlocks {
    u8* data;
    float* scales;
    int tokens, lines, columns;  // A row of the batch has `tokens` lines.

    // Of a block of a row, whose accumulators start at `values` in four lanes. Rounding keeps the largest the largest.
    template <class T> static INLINE Scale scale_of(const float* values, float factor) {
        float amax = 0;
        UNROLL for (int i = 0; i < BLOCK / 4; i++) amax = max_or_nan(amax, fabsf(values[i / 2 * 4 + i % 2]));
        UNROLL for (int bit = 1; bit < 4; bit *= 2) amax = max_or_nan(amax, __shfl_xor_sync(ALL_LANES, amax, bit));
        return scale_for(fabsf(round_to<T>(amax * factor, 0).x));
    }

    // Writes eight values, and with a block's first their scale.
    template <class T> INLINE void write(const Job& job, int row, int column, const u32* pairs, Scale scale) const {
        float values[8];
        UNROLL for (int i = 0; i < 8; i++) values[i] = pick(unpack<T>(pairs[i / 2]), i % 2) * scale.inverse;
        const i64 line = job.batch * tokens + job.start + row;
        const uint2 bytes = {pack_fp8<e4m3>(values), pack_fp8<e4m3>(values + 4)};
        *reinterpret_cast<uint2*>(data + line * columns + column) = bytes;
        if (column % BLOCK == 0) scales[i64(column / BLOCK) * lines + line] = scale.value;
    }
};

// [B, S, heads, size] in 16 bits, with rows in whole vectors.
struct HeadRows {
    void* data;
    i64 batch_stride, token_stride, head_stride;
    int size;

    INLINE uint4* at(const Job& job, int row) const {
        const i64 index = job.batch * batch_stride + (job.start + row) * token_stride + job.head * head_stride;
        return reinterpret_cast<uint4*>(static_cast<u16*>(data) + index);
    }

    // Writes a warp's accumulators, each row times a factor. Four lanes trade pairs until each has a whole vector.
    // If it COPIES, the rounded values go to `copy` too.
    template <class T, int WIDTH, bool COPIES = false>
    INLINE void write(const Job& job, int warp, const float* values, float2 factors, HeadBlocks copy = {}) const {
        const int lane = threadIdx.x % 4;
        UNROLL for (int r = 0; r < 2; r++) {
            const int row = job.row + thread_row(warp) + 8 * r;
            const float factor = pick(factors, r) * job.factor;
            uint4* to = at(job, row) + lane;
            Scale scale = {};
            UNROLL for (int first = 0; first < WIDTH / 8; first += 4) {
                if (COPIES && 8 * first % BLOCK == 0) scale = copy.scale_of<T>(values + 4 * first + 2 * r, factor);
                u32 pairs[4];
                UNROLL for (int j = 0; j < 4; j++) {
                    const float* pair = values + 4 * (first + j) + 2 * r;
                    pairs[j] = pack<T>(pair[0] * factor, pair[1] * factor);
                }
                UNROLL for (int turn = 0; turn < 4; turn++) {
                    const int bit = 1 + turn / 2, low = turn % 2 * (3 - bit), high = low + bit;
                    const u32 got = __shfl_xor_sync(ALL_LANES, lane & bit ? pairs[low] : pairs[high], bit);
                    pairs[low] = lane & bit ? got : pairs[low], pairs[high] = lane & bit ? pairs[high] : got;
                }
                if (const int column = 8 * (first + lane); row >= 0 && column < size) {
                    to[first] = {pairs[0], pairs[1], pairs[2], pairs[3]};
                    if constexpr (COPIES) copy.write<T>(job, row, job.head * size + column, pairs, scale);
                }
            }
        }
    }
};
