// Sums in fp32 and in a fixed order, so that results are the same bits on every run.
#pragma once
#include "groups.cuh"

// out[token] = the sum of the token's rows. A warp takes 64 vectors of 16 bytes from one token.
template <class T> struct Combine {
    static constexpr int WIDTH = 16 / sizeof(T), VECTORS = 2, DEPTH = 4;

    struct Arguments {
        const uint4* rows;  // Padded to whole vectors.
        const int* row_of_slot;  // Every `slot_stride` ints.
        T* out;
        int tokens, top_k, columns, warps_per_token, slot_stride;
    };

    static INLINE void run(const Arguments& x) {
        follow_previous_kernel();
        const u32 warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, token = warp / x.warps_per_token;
        if (token >= x.tokens) return;
        const int first = warp % x.warps_per_token * 32 * VECTORS + threadIdx.x % 32;
        const int pitch = ceil_div(x.columns, WIDTH);
        const int* const slots = x.row_of_slot + i64(token) * x.top_k * x.slot_stride;

        float sums[VECTORS][WIDTH] = {};
        for (int start = 0; start < x.top_k; start += DEPTH) {
            int rows[DEPTH];
            uint4 loaded[DEPTH][VECTORS] = {};
            UNROLL for (int j = 0; j < DEPTH; j++)
                rows[j] = start + j < x.top_k ? slots[(start + j) * x.slot_stride] : -1;
            UNROLL for (int j = 0; j < DEPTH; j++)
                UNROLL for (int v = 0; v < VECTORS; v++)
                    if (rows[j] >= 0 && first + 32 * v < pitch)
                        loaded[j][v] = x.rows[i64(rows[j]) * pitch + first + 32 * v];
            UNROLL for (int j = 0; j < DEPTH; j++)
                UNROLL for (int v = 0; v < VECTORS; v++) add(sums[v], loaded[j][v]);
        }
        UNROLL for (int v = 0; v < VECTORS; v++) {
            const int column = (first + 32 * v) * WIDTH;
            T* to = x.out + i64(token) * x.columns + column;
            if (x.columns % WIDTH) {
                UNROLL for (int i = 0; i < WIDTH; i++)
                    if (column + i < x.columns) to[i] = narrow<T>(sums[v][i]);
            } else if (column < x.columns) {
                const auto& sum = sums[v];
                *reinterpret_cast<uint4*>(to) = {word(sum, 0), word(sum, 1), word(sum, 2), word(sum, 3)};
            }
        }
    }

    static INLINE void add(float (&sums)[WIDTH], uint4 vector) {
        const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
        UNROLL for (int i = 0; i < 4; i++) {
            if constexpr (same<T, f32>) {
                sums[i] += __uint_as_float(words[i]);
            } else {
                const float2 pair = unpack<T>(words[i]);
                sums[2 * i] += pair.x, sums[2 * i + 1] += pair.y;
            }
        }
    }

    static INLINE u32 word(const float (&sums)[WIDTH], int i) {
        if constexpr (same<T, f32>) return __float_as_uint(sums[i]);
        else return pack<T>(sums[2 * i], sums[2 * i + 1]);
    }
};

// The routing weights' gradient: each row's partial sums, added and put in its slot. Rows in the tail give zero.
struct SumRowPartials {
    struct Arguments {
        Groups groups;
        Floats out;
        const float* partials;   // [parts, rows]
        const int* slot_of_row;  // Null if rows are their own slots.
        int parts;
    };

    static INLINE void run(const Arguments& x) {
        follow_previous_kernel();
        const int row = blockIdx.x * blockDim.x + threadIdx.x;
        if (row >= x.groups.rows) return;
        const float guard = *x.groups.guard();
        float sum = 0;
        if (row < x.groups.spans()[x.groups.count].first_row)
            _Pragma("unroll 16") for (int part = 0; part < x.parts; part++)
                sum += x.partials[i64(part) * x.groups.rows + row];
        x.out.set(0, x.slot_of_row ? x.slot_of_row[row] : row, sum * guard);
    }
};

// A bias's gradient: the column sums of a group's row blocks, added. A CTA takes 32 columns of one group.
struct SumBlockPartials {
    static constexpr int WARPS = 8;

    struct Arguments {
        Groups groups;
        Floats out;             // [groups, sections * width]
        const float* partials;  // [blocks, sections * pitch]
        int blocks /* without groups */, sections, width, pitch;
    };

    static INLINE void run(const Arguments& x) {
        __shared__ float sums[WARPS][32];
        follow_previous_kernel();
        const int columns = x.sections * x.width, strips = ceil_div(columns, 32), group = blockIdx.x / strips;
        const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, column = blockIdx.x % strips * 32 + lane;
        const Span span = x.groups.table ? x.groups.spans()[group] : Span{0, 0, 0, x.blocks};
        const float* from = x.partials + column / x.width * x.pitch + column % x.width;
        const float guard = x.groups.table ? *x.groups.guard() : 1;
        float sum = 0;
        if (column < columns)
            _Pragma("unroll 8") for (int i = warp; i < span.blocks; i += WARPS)
                sum += from[i64(span.first_block + i) * x.sections * x.pitch];
        sums[warp][lane] = sum;
        __syncthreads();
        if (warp || column >= columns) return;
        UNROLL for (int other = 1; other < WARPS; other++) sum += sums[other][lane];
        x.out.set(group, column, sum * guard);
    }
};
