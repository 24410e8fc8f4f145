// What follows the head's GEMM (logits.cuh): each token's loss, and one pass from the stored logits to their gradient.
#pragma once
#include "ptx_library.cuh"
#include "quantize.cuh"

constexpr float LOG2_E = 1.442695041f;

INLINE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

// What the GEMM found. A logit is cap * tanh(scale * product / cap), or with a cap of zero, scale * product.
struct Scores {
    static constexpr int COLUMNS = 256;
    // The top of a tile whose logits are all minus infinity, which must not be taken from itself.
    static constexpr float LOWEST = -3e38f;

    const i64* labels;
    float *tops, *sums, *totals /* of the logits, or null */;  // Each [tiles, rows].
    float* picked;                                             // [rows]
    int rows, columns;
    float scale, cap, inverse_cap;

    INLINE i64 at(int tile, int row) const { return i64(tile) * rows + row; }

    // The cap's slope. Unlike fmaxf, this keeps a NaN.
    INLINE float slope(float logit) const { return max_or_nan(fmaf(-logit * inverse_cap, logit * inverse_cap, 1), 0); }
};

// With p = exp(logit - top - log_sum), a token's gradient is (weight * p - floor) * slope, except at its label.
struct TokenGradient {
    float top, log_sum, weight, floor, at_label;
    int label;
};

// A CTA takes 32 tokens, and each of its warps a share of the tiles.
struct TokenLosses {
    static constexpr int WARPS = 8;

    struct Arguments {
        Scores scores;
        const float* upstream;     // [rows]
        TokenGradient* gradients;  // Both are null if there is no gradient.
        float* losses;
        i64 ignore_index;
        float smoothing, z_loss;
    };

    static INLINE void run(const Arguments& x) {
        __shared__ float tops[WARPS][32], sums[WARPS][32], totals[WARPS][32];
        follow_previous_kernel();
        const Scores& s = x.scores;
        const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, row = blockIdx.x * 32 + lane;
        const i64 label = row < s.rows ? s.labels[row] : x.ignore_index;
        // The GEMM may have skipped an ignored token.
        const int tiles = label == x.ignore_index ? 0 : (s.columns - 1) / Scores::COLUMNS + 1;
        float top = Scores::LOWEST, sum = 0, total = 0;
        _Pragma("unroll 8") for (int i = warp; i < tiles; i += WARPS) top = fmaxf(top, s.tops[s.at(i, row)]);
        _Pragma("unroll 8") for (int i = warp; i < tiles; i += WARPS) {
            sum = fmaf(s.sums[s.at(i, row)], fast_exp(s.tops[s.at(i, row)] - top), sum);
            if (s.totals) total += s.totals[s.at(i, row)];
        }
        tops[warp][lane] = top, sums[warp][lane] = sum, totals[warp][lane] = total;
        __syncthreads();
        if (warp || row >= s.rows) return;
        if (!tiles) {
            x.losses[row] = 0;
            if (x.gradients) x.gradients[row] = {-Scores::LOWEST, 0, 0, 0, 0, -1};
            return;
        }
        sum = total = 0;
        UNROLL for (int i = 0; i < WARPS; i++) top = fmaxf(top, tops[i][lane]);
        UNROLL for (int i = 0; i < WARPS; i++)
            sum = fmaf(sums[i][lane], fast_exp(tops[i][lane] - top), sum), total += totals[i][lane];
        finish(x, row, label, top, exact_log(sum), total / s.columns);
    }

    static INLINE void finish(const Arguments& x, int row, i64 label, float top, float log_sum, float mean) {
        const Scores& s = x.scores;
        const bool valid = u64(label) < u64(s.columns);
        const float nan = __uint_as_float(0x7FC00000), logit = valid ? s.picked[row] : nan;
        const float surprise = top - logit + log_sum, lse = top + log_sum;
        const float smooth = x.smoothing ? x.smoothing * (top - mean + log_sum) : 0;
        x.losses[row] = (1 - x.smoothing) * surprise + smooth + x.z_loss * lse * lse;
        if (!x.gradients) return;
        const float factor = valid ? x.upstream[row] * s.scale : nan;
        const float weight = factor * (1 + 2 * x.z_loss * lse), floor = factor * x.smoothing / s.columns;
        const float at_label = fmaf(weight, fast_exp(-surprise), -factor * (1 - x.smoothing)) - floor;
        x.gradients[row] = {top, log_sum, weight, floor, s.cap ? at_label * s.slope(logit) : at_label, int(label)};
    }
};

// Overwrites a tile of logits with their gradient: if QUANTIZED, as the pass of quantize.cuh would write a tensor of T.
// The logits' rows are padded to whole tiles, with minus infinity.
template <class T, bool CAPPED, bool QUANTIZED, bool SUMS> struct LogitGradient {
    struct Arguments {
        QuantizeArguments pass;
        Scores scores;
        const TokenGradient* gradients;
        const u8* upper;  // If QUANTIZED, as in logits.cuh.
    };

    static INLINE void run(const Arguments& x) {
        const Quantize<T, PER_LINE, PER_LINE, false, SUMS, e4m3> pass{Place::of(x.pass.source, blockIdx.x), x.pass};
        if (pass.tail) return;
        const Patch<T> patch = gradient(x, pass);
        if constexpr (QUANTIZED) {
            __syncthreads();
            if (x.pass.by_rows.data) pass.write_rows(patch.template quantize<PER_LINE, false>({}));
            if (x.pass.by_columns.data) pass.write_columns(patch.template quantize<PER_LINE, true>({}));
            if constexpr (SUMS) pass.write_sums(patch);
        } else {
            UNROLL for (int i = 0; i < 8; i++)
                if (i < pass.live_rows) write_vector(start_of(pass) + u64(i) * pass.from.row_bytes, patch.words[i]);
        }
    }

    static INLINE Patch<T> gradient(const Arguments& x, const Place& place) {
        const Scores& s = x.scores;
        const u8* start = start_of(place);
        u32 row_bytes = place.from.row_bytes;
        if constexpr (QUANTIZED) {
            const u64 line = u64(place.row_block) * row_bytes + place.first_column + place.row;
            if (place.column < BLOCK / 2) start -= place.first_column;
            else start = x.upper + line * BLOCK + (2 * place.column - BLOCK), row_bytes = BLOCK;
        }
        Patch<f16> logits;
        UNROLL for (int i = 0; i < 8; i++)
            if (i < place.live_rows) read_vector<f16>(logits.words[i], start + u64(i) * row_bytes);
        TokenGradient token = {0, 0, 0, 0, 0, -1};
        float tile_top = 0;
        if (place.kept < place.live_rows) {
            token = x.gradients[place.kept_row];
            tile_top = s.tops[s.at(place.first_column / Scores::COLUMNS, place.kept_row)];
        }
        const float shift = (tile_top - token.top - token.log_sum) * LOG2_E;
        Patch<T> patch;
        UNROLL for (int i = 0; i < 8; i++) {
            const float by = from_keeper(shift, i), weight = from_keeper(token.weight, i);
            const float floor = from_keeper(token.floor, i), top = CAPPED ? from_keeper(tile_top, i) : 0;
            float v[8];
            UNROLL for (int c = 0; c < 8; c++) {
                v[c] = fmaf(weight, fast_exp2(fmaf(logits.at(i, c), LOG2_E, by)), -floor);
                if constexpr (CAPPED) v[c] *= s.slope(logits.at(i, c) + top);
            }
            UNROLL for (int j = 0; j < 4; j++) patch.words[i][j] = pack<T>(v[2 * j], v[2 * j + 1]);
        }
        // Few tiles have a label.
        if (__any_sync(ALL_LANES, u32(token.label - place.first_column) < BLOCK)) {
            const u32 both = pack<T>(token.at_label, token.at_label);
            UNROLL for (int i = 0; i < 8; i++) {
                const u32 label = from_keeper(token.label, i) - place.first_column - place.column;
                const u32 value = from_keeper(both, i), halves = label % 2 ? 0x7610 : 0x3254;
                // Given a branch here, the compiler would index the patch, and so keep it in local memory.
                UNROLL for (int j = 0; j < 4; j++)
                    patch.words[i][j] = __byte_perm(patch.words[i][j], value, label / 2 == j ? halves : 0x3210);
            }
        }
        return patch;
    }

    static INLINE u8* start_of(const Place& place) {
        const u64 row = place.block.first_row + place.row, column = place.first_column + place.column;
        return static_cast<u8*>(const_cast<void*>(place.from.data)) + row * place.from.row_bytes + column * sizeof(f16);
    }
};
