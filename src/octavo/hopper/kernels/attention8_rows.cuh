// What a math warp of 8-bit attention does with its rows. attention8_tiles.cuh describes the operands.
#pragma once
#include "attention_feed.cuh"

constexpr u32 SLAB_BYTES = BLOCK * BLOCK;

// Starts d[64, N] = the warpgroup's rows of `own` times N rows of `streamed` transposed, in INT8.
template <int N> INLINE void start_integers(u32* d, u32 own, int warp, u32 streamed) {
    const u32 a = by_columns(own + warp / 4 * 64 * 128), b = by_columns(streamed);
    mma_begin();
    UNROLL for (int k = 0; k < 4; k++) mma_integers<N>(d, a + 2 * k, b + 2 * k, k > 0);
    mma_commit();
}

constexpr float BIAS = 0x1.8p23f;

// Takes those products when they have arrived, and hides the ones that do not meet. A BIASED one has BIAS added.
template <int N, bool BIASED = false>
INLINE void take_integers(float* scores, u32* products, const Job& job, int warp, int column) {
    pin_pairs<N / 2>(products);
    UNROLL for (int i = 0; i < N / 2; i++) scores[i] = BIASED ? biased(products[i]) : int(products[i]);
    shape_scores<N>(scores, job, warp, column, 0);
}

// What takes those products to powers of 2. A hidden score stays hidden only if it is not zero.
INLINE float exponent_of(float own, float streamed) { return max_or_nan(own * streamed, 0x1p-100f); }

// Rounds N columns, each row times a factor, for `start_quads`. Of each 16, lane t has 2t, 2t + 1, 2t + 8 and 2t + 9.
template <int N> INLINE void pack_quads(u32* quads, const float* v, float2 factors = {1, 1}) {
    UNROLL for (int i = 0; i < N / 8; i++) {
        const float *from = v + i / 2 * 8 + i % 2 * 2, factor = pick(factors, i % 2);
        quads[i] = pack_e4m3(from[0] * factor, from[1] * factor, from[4] * factor, from[5] * factor);
    }
}

// Starts d[64, 128] = quads[64, N] times N tokens of a slab by channels, plus d if KEEP.
template <int N, bool KEEP> INLINE void start_quads(float* d, u32* quads, u32 tokens) {
    if constexpr (KEEP) pin<64>(d);
    pin_pairs<N / 8>(quads);
    mma_begin();
    UNROLL for (int k = 0; k < N / 32; k++)
        mma_held<BLOCK, e4m3>(d, quads + 4 * k, by_columns(tokens) + 2 * k, KEEP || k > 0);
    mma_commit();
}

// The tensor cores keep 14 bits of an FP8 sum, so each step's is added here.
INLINE void promote(float* sums, float* part, float2 factors) {
    pin<64>(part);
    UNROLL for (int i = 0; i < 64; i++) sums[i] = fmaf(part[i], pick(factors, i / 2 % 2), sums[i]);
}

// The largest in one of the thread's two rows, if it is positive. Integers are compared three at a time, floats two.
INLINE int positive_max(const float* v, int r) {
    int tops[2] = {0, 0};
    UNROLL for (int i = 0; i < 16; i++) {
        const int left = __float_as_uint(v[4 * i + 2 * r]), right = __float_as_uint(v[4 * i + 2 * r + 1]);
        tops[i % 2] = max(max(left, right), tops[i % 2]);
    }
    return max(tops[0], tops[1]);
}

// Of the four lanes that share a row.
INLINE float row_max(float top) {
    UNROLL for (int bit = 1; bit < 4; bit *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, bit));
    return top;
}
