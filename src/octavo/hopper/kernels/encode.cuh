// Quantises to any format. A CTA reads one 128x128 tile, whose lines are its rows or its COLUMNS, and writes a run of
// 128 elements of each line. A thread has a segment of 8 elements in each of 8 lines.
//
// The format is a run-time value, and all threads branch on it alike. Blocks inside a line are many, so the segments'
// maxima go to shared memory, and one thread works out each block's scale. A patch lies within any square block, so
// there each thread works out its one scale itself.
#pragma once
#include "rules.cuh"
#include "source.cuh"

// Where a buffer keeps what belongs to a matrix, a run and a line. Strides count bytes.
struct Spread {
    u8* data;
    i64 matrix_stride, run_stride, line_stride;

    INLINE u8* at(u32 matrix, u32 run, u32 line) const {
        return data + matrix * matrix_stride + run * run_stride + line * line_stride;
    }
};

struct EncodeArguments {
    Source source;
    Spread data, scales, tensor_scales;  // In `scales`, the lines of a block count as one.
    i64 scale_block_stride;
    const float* maxima;                 // Of blocks that span a whole axis, or their factors; else null.
    i64 maxima_member_stride, maxima_line_stride;
    const float* whole;  // [members], for two levels of scales.
    const u64* seed;     // Null to round to nearest.
    Rules rules;
    int across_shift, along_shift;  // A block's sides as powers of two; along a line, at most a run.
    u32 data_length, scale_length;  // The elements of a line that have room in `data`, and that start blocks.
};

template <class T, bool COLUMNS> struct Encode : Place {
    using Arguments = EncodeArguments;
    static constexpr int PITCH = BLOCK + 4;  // Spreads a line's segments over the banks.

    const Arguments& x;
    int line = COLUMNS ? column : row, segment = (COLUMNS ? row : column) / 8;  // Of the patch, in the tile.
    u32 run_index = COLUMNS ? row_block : column_block;
    u32 first_line = COLUMNS ? first_column : block.first_row;
    int lines = COLUMNS ? min(from.columns - first_column, BLOCK) : block.rows;

    static INLINE void run(const Arguments& x) { Encode{of(x.source, blockIdx.x), x}.encode(); }

    INLINE void encode() const {
        alignas(16) __shared__ u32 keys[2][BLOCK];
        Patch<T> patch = read<T>(kept_row);
        const int t = threadIdx.x;
        if (x.seed) {
            const u32 first = t < BLOCK ? matrix * (COLUMNS ? from.columns : from.rows) + first_line
                                        : COLUMNS ? block.first_row : first_column;
            keys[t / BLOCK][t % BLOCK] = noise_key(*x.seed, t < BLOCK, first + t % BLOCK);
        }
        float2 outer = {};
        if (x.whole) {
            outer = x.rules.outer(tail ? 0 : x.whole[member()]);
            const Spread& to = x.tensor_scales;
            if (t < lines && (to.line_stride || first_line + t == 0) && (to.run_stride || run_index == 0))
                *reinterpret_cast<float*>(to.at(matrix, run_index, first_line + t)) = outer.y;
        }
        float factors[8];
        if (x.across_shift) {
            const float factor = scale_square(patch, outer);
            UNROLL for (int i = 0; i < 8; i++) factors[i] = factor;
        } else {
            scale_lines(patch, outer, factors);
        }
        if (x.rules.rule == FACTOR) spoil_infinities(patch);
        write(patch, factors, keys[0] + line, keys[1] + 8 * segment);
    }

    // Maxima are taken of words, which hold two 16-bit values or one of fp32.
    static INLINE u32 larger(u32 a, u32 b) {
        if constexpr (same<T, f32>)
            return __float_as_uint(max_or_nan(fabsf(__uint_as_float(a)), fabsf(__uint_as_float(b))));
        else return larger_magnitudes<T>(a, b);
    }

    static INLINE float half_of(u32 word, int half) {
        if constexpr (same<T, f32>) return __uint_as_float(word);
        else return pick(unpack<T>(word), half);
    }

    static INLINE u32 of_both(u32 word) { return same<T, f32> ? word : larger(word, __byte_perm(word, 0, 0x1032)); }

    static INLINE u32 along_row(const Patch<T>& patch, int i) {
        u32 top = patch.words[i][0];
        UNROLL for (int j = 1; j < 2 * int(sizeof(T)); j++) top = larger(top, patch.words[i][j]);
        return top;
    }

    static INLINE u32 down_column(const Patch<T>& patch, int j) {
        u32 top = patch.words[0][j];
        UNROLL for (int i = 1; i < 8; i++) top = larger(top, patch.words[i][j]);
        return top;
    }

    INLINE float given(int line) const {
        if (tail) return x.rules.rule == FACTOR;
        return x.maxima[member() * x.maxima_member_stride + (first_line + line) * x.maxima_line_stride];
    }

    INLINE void put_scale(u32 line_block, u32 along, u32 stored) const {
        if (run_index * BLOCK + (along << x.along_shift) >= x.scale_length) return;
        u8* to = x.scales.at(matrix, run_index, line_block) + along * x.scale_block_stride;
        if (x.rules.rule == POW2 || x.rules.rule == FP32 || x.rules.rule == FACTOR) *reinterpret_cast<u32*>(to) = stored;
        else *to = stored;
    }

    INLINE float scale_square(const Patch<T>& patch, float2 outer) const {
        __shared__ u32 tops[16][16];
        const int side = 1 << (x.along_shift - 3);  // In patches.
        float amax;
        if (x.maxima) {
            amax = given(0);
            __syncthreads();
        } else {
            u32 top = along_row(patch, 0);
            UNROLL for (int i = 1; i < 8; i++) top = larger(top, along_row(patch, i));
            ROLLED for (int step = 1; step < side; step *= 2) top = larger(top, __shfl_xor_sync(ALL_LANES, top, step));
            tops[row / 8][column / 8] = top;
            __syncthreads();
            const int first = row / 8 & -side;
            ROLLED for (int i = first; i < first + side; i += 2)
                top = larger(top, larger(tops[i][column / 8], tops[i + 1][column / 8]));
            amax = fabsf(half_of(of_both(top), 1));
        }
        const Choices chosen = x.rules.choose(amax, outer);
        const u32 line_block = (first_line + line) >> x.across_shift;
        if (line < lines && line_block << x.across_shift == first_line + line && (segment & (side - 1)) == 0)
            put_scale(line_block, segment >> (x.along_shift - 3), chosen.stored);
        return chosen.factor;
    }

    INLINE void scale_lines(const Patch<T>& patch, float2 outer, float (&factors)[8]) const {
        // Each segment's maximum. A block's first is then replaced by its factor.
        alignas(16) __shared__ float of_segment[16][PITCH];
        const int segments = 1 << (x.along_shift - 3), mine = threadIdx.x % BLOCK;
        if (!x.maxima) {
            float tops[8];
            UNROLL for (int i = 0; i < 8; i++)
                tops[i] = COLUMNS ? half_of(down_column(patch, i * sizeof(T) / 4), i % 2)
                                  : half_of(of_both(along_row(patch, i)), 1);
            float4* to = reinterpret_cast<float4*>(&of_segment[segment][line]);
            to[0] = {tops[0], tops[1], tops[2], tops[3]}, to[1] = {tops[4], tops[5], tops[6], tops[7]};
            __syncthreads();
        }
        ROLLED for (int along = threadIdx.x / BLOCK; along * segments < 16; along += 2) {
            float* first = &of_segment[along * segments][mine];
            float amax = 0;
            if (!x.maxima) {
                ROLLED for (int i = 0; i < segments; i += 2)
                    amax = max_or_nan(amax, max_or_nan(fabsf(first[i * PITCH]), fabsf(first[(i + 1) * PITCH])));
            } else if (mine < lines) {
                amax = given(mine);
            }
            const Choices chosen = x.rules.choose(amax, outer);
            *first = chosen.factor;
            if (mine < lines) put_scale(first_line + mine, along, chosen.stored);
        }
        __syncthreads();
        const float4* chosen = reinterpret_cast<const float4*>(&of_segment[segment & -segments][line]);
        UNROLL for (int i = 0; i < 2; i++) {
            const float4 v = chosen[i];
            factors[4 * i] = v.x, factors[4 * i + 1] = v.y, factors[4 * i + 2] = v.z, factors[4 * i + 3] = v.w;
        }
    }

    // An infinity would saturate, and so hide. Only a full exponent carries into the sign, which then marks the mantissa.
    static INLINE void spoil_infinities(Patch<T>& patch) {
        constexpr u32 SIGNS = same<T, f32> ? 0x80000000 : 0x80008000, ONES = SIGNS >> (same<T, f16> ? 5 : 8);
        UNROLL for (int i = 0; i < 8; i++) {
            UNROLL for (u32& word : patch.words[i]) word |= (((word & ~SIGNS) + ONES) & SIGNS) >> 15;
        }
    }

    INLINE uint2 codes(const Patch<T>& patch, int i, float factor, const u32* line_keys, const u32* keys) const {
        float v[8];
        UNROLL for (int j = 0; j < 8; j++) v[j] = (COLUMNS ? patch.at(j, i) : patch.at(i, j)) * factor;
        if (x.seed) {
            UNROLL for (int j = 0; j < 8; j++) v[j] = x.rules.round_at_random(v[j], line_keys[i] * keys[j]);
        }
        if (x.rules.element == E2M1) return {pack_e2m1(v, factor != factor), 0};
        if (x.rules.element == E4M3) return {pack_fp8<e4m3>(v), pack_fp8<e4m3>(v + 4)};
        return {pack_fp8<e5m2>(v), pack_fp8<e5m2>(v + 4)};
    }

    // Columns go through shared memory, so that 16 neighbouring threads write one whole run.
    INLINE void write(const Patch<T>& patch, const float (&factors)[8], const u32* line_keys, const u32* keys) const {
        __shared__ uint2 transposed[COLUMNS ? BLOCK : 1][16];
        const int swizzled = (row ^ column) / 8;
        if constexpr (COLUMNS) {
            UNROLL for (int i = 0; i < 8; i++)
                transposed[column + i][swizzled] = codes(patch, i, factors[i], line_keys, keys);
            __syncthreads();
        }
        const bool packed = x.rules.element == E2M1;
        const int count = run_index * BLOCK + column < x.data_length ? lines - row : 0;
        u8* to = x.data.at(matrix, run_index, first_line + row) + (packed ? column / 2 : column);
        UNROLL for (int i = 0; i < 8; i++, to += x.data.line_stride) {
            uint2 bytes;
            if constexpr (COLUMNS) bytes = transposed[row + i][swizzled];
            else bytes = codes(patch, i, factors[i], line_keys, keys);
            if (i < count && packed) *reinterpret_cast<u32*>(to) = bytes.x;
            if (i < count && !packed) *reinterpret_cast<uint2*>(to) = bytes;
        }
    }
};
