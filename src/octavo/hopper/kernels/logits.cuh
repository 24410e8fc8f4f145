// The epilogue of a language model's head. It takes what the loss needs from the fp32 logits, while they are in
// registers: for each row of a tile their largest, the `top`, and the sum of exp(logit - top); and the label's logit.
//
// For the gradient it writes logit - top in FP16. That is as small as a BF16 logit, but its error does not grow with
// the logit: it is at most 2^-11 of the distance from the top, and so least where the probability is.
//
// A block of 128x128 logits takes as many bytes as its gradient does in both FP8 layouts. So it can lie where those
// will: its first 64 columns among the rows, and its others among the columns.
#pragma once
#include "gemm.cuh"
#include "scores.cuh"

template <bool CAPPED> struct Logits : EpilogueBase {
    static constexpr int SLABS = 4, COUNT = Scores::COLUMNS / 2;

    struct Arguments {
        Output out;    // Without columns, nothing is written.
        Output upper;  // If it has columns, [row blocks * padded vocabulary, 64], and `out` is half as wide.
        Scores scores;
    };

    const Arguments& x;
    u32 labels[2] = {};  // From the tile's first column.

    static INLINE constexpr int results(int) { return SLABS; }

    static INLINE Destination destination(const Arguments& x, const Strip& strip, int, int slab) {
        const int block = strip.column + slab / 2 * BLOCK, padded = 2 * x.out.columns;
        if (!x.upper.columns) return {x.out, 0, block + slab % 2 * BLOCK / 2};
        if (slab % 2 == 0 || block >= padded) return {x.out, 0, block / 2};
        return {x.upper, 0, 0, strip.row / BLOCK * (padded - BLOCK) + block};
    }

    INLINE void begin(const Strip& strip) {
        UNROLL for (int r = 0; r < 2; r++)
            labels[r] = has_row(strip, r) ? u32(x.scores.labels[row(strip, r)]) - strip.column : ~0u;
    }

    // The thread's value i lies in its row i / 2 % 2, and so many columns past its first.
    static INLINE constexpr int columns_on(int i) { return i / 4 * 8 + i % 2; }

    INLINE void stage(const Strip& strip, const float* total, int) const {
        const Scores& s = x.scores;
        const int first = slabs.lane % 4 * 2;
        // The accumulators are not read again, and a copy would not fit beside them.
        float* z = const_cast<float*>(total);
        if constexpr (CAPPED) {
            const float steepness = s.scale * s.inverse_cap;
            UNROLL for (int i = 0; i < COUNT; i++) z[i] = s.cap * exact_tanh(z[i] * steepness);
        } else if (s.scale != 1) {
            UNROLL for (int i = 0; i < COUNT; i++) z[i] *= s.scale;
        }
        float totals[2] = {};
        if (s.totals) UNROLL for (int i = 0; i < COUNT; i++) totals[i / 2 % 2] += z[i];
        if (s.columns - strip.column < Scores::COLUMNS) {
            const int count = s.columns - strip.column - first;
            UNROLL for (int i = 0; i < COUNT; i++) z[i] = columns_on(i) < count ? z[i] : __uint_as_float(0xFF800000);
        }
        UNROLL for (int r = 0; r < 2; r++) {
            if (labels[r] < Scores::COLUMNS && (labels[r] & 6) == first) {
                float picked = 0;
                UNROLL for (int j = 0; j < COUNT / 2; j++) {
                    const int i = j / 2 * 4 + 2 * r + j % 2;
                    picked = columns_on(i) == labels[r] - first ? z[i] : picked;
                }
                s.picked[row(strip, r)] = picked;
            }
            __syncwarp();
            summarize(strip, r, z + 2 * r, totals[r]);
        }
        if (x.out.columns) slabs.put<f16, SLABS>(z);
    }

    // Takes the top off row r, whose pairs are 4 apart in z. A NaN is no top, but it spoils the sum.
    INLINE void summarize(const Strip& strip, int r, float* z, float total) const {
        float tops[2] = {Scores::LOWEST, Scores::LOWEST}, sums[2] = {};
        UNROLL for (int j = 0; j < COUNT / 2; j++) tops[j % 2] = fmaxf(tops[j % 2], z[j / 2 * 4 + j % 2]);
        float top = fmaxf(tops[0], tops[1]);
        UNROLL for (int step = 1; step < 4; step *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, step));
        UNROLL for (int j = 0; j < COUNT / 2; j++) sums[j % 2] += fast_exp(z[j / 2 * 4 + j % 2] -= top);
        float sum = sums[0] + sums[1];
        UNROLL for (int step = 1; step < 4; step *= 2) {
            sum += __shfl_xor_sync(ALL_LANES, sum, step);
            total += __shfl_xor_sync(ALL_LANES, total, step);
        }
        if (slabs.lane % 4 == 0 && has_row(strip, r)) {
            const i64 at = x.scores.at(strip.column / Scores::COLUMNS, row(strip, r));
            x.scores.tops[at] = top, x.scores.sums[at] = sum;
            if (x.scores.totals) x.scores.totals[at] = total;
        }
        __syncwarp();
    }
};
