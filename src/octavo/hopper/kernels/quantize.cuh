// The pass between GEMMs. A CTA reads one 128x128 tile once, and writes whatever the next GEMMs need of it:
//   its rows in E4M3, also scattered to the token's experts; its columns in E4M3; the partial sums that biases need.
// The source is of any float type, or rows in E4M3. With groups, a tile is a row block, whose rows may be gathered.
#pragma once
#include "groups.cuh"
#include "patch.cuh"

// Where quantised lines go. A line is a row or a column, and a block is 128 of its elements.
struct Target {
    u8* data;
    i64 matrix_stride, line_stride, block_stride;
    i64 length;     // Of a line, in bytes, padding included.
    float* scales;  // May be null. Under PER_TILE, 128 lines count as one.
    i64 scale_matrix_stride, scale_line_stride, scale_block_stride;

    INLINE void put(int matrix, int line, int block, int offset, uint2 bytes) const {
        if (i64(block) * BLOCK + offset < length)
            *reinterpret_cast<uint2*>(data + matrix * matrix_stride + line * line_stride + block * block_stride + offset) = bytes;
    }

    INLINE void put_scale(int matrix, int line, int block, float scale) const {
        if (scales) scales[matrix * scale_matrix_stride + line * scale_line_stride + block * scale_block_stride] = scale;
    }
};

struct QuantizeArguments {
    const void* source;  // [outer, inner, rows, columns]
    i64 outer_stride, inner_stride, row_stride, column_stride;
    const float* scales;  // Of an E4M3 source's rows; null counts as 1.
    i64 scale_row_stride, scale_block_stride;
    int inner, rows, columns, aligned;
    int row_blocks, column_blocks, panel;  // CTAs cover a panel of column blocks at a time, to keep gathered rows in L2.
    int fill_tail;                         // Whether to write zeros for the rows past the last group.
    Groups groups;
    const int *gather /* [rows] */, *scatter /* [rows, copies] */;
    i64 copies;
    Target by_rows, scattered, by_columns;
    Floats row_weights, bias;
    float *column_sums /* [row blocks, columns], weighted */, *bias_dots /* [column blocks, rows] */;
};

// With CHAINED, the columns are made from the quantised rows.
template <class T, Scaling ROWS, Scaling COLUMNS, bool CHAINED, bool SUMS> struct Quantize {
    using Arguments = QuantizeArguments;
    const Arguments& x;
    int matrix, row_block, column_block;
    RowBlock block;
    int live_rows;                                                    // The others read as zero.
    int row = threadIdx.x / 16 * 8, column = threadIdx.x % 16 * 8;  // Of the patch, in the tile.

    static INLINE void run(const Arguments& x) {
        const u32 per_matrix = x.row_blocks * x.column_blocks, per_panel = x.row_blocks * x.panel;
        const u32 first = blockIdx.x % per_matrix / per_panel * x.panel, within = blockIdx.x % per_matrix % per_panel;
        const u32 width = min(u32(x.panel), x.column_blocks - first);
        const int row_block = within / width;
        follow_previous_kernel();
        RowBlock block = {0, row_block * BLOCK, min(x.rows - row_block * BLOCK, BLOCK)};
        if (x.groups.table) block = x.groups.blocks()[row_block];
        const bool tail = x.groups.table && block.group == x.groups.count;
        if (tail && !x.fill_tail) return;
        Quantize{x, int(blockIdx.x / per_matrix), row_block, int(first + within % width), block, tail ? 0 : block.rows}.convert();
    }

    INLINE void convert() const {
        int sources[8];
        UNROLL for (int i = 0; i < 8; i++) {
            const int own = block.first_row + row + i;
            sources[i] = row + i >= live_rows ? -1 : x.gather ? x.gather[own] : own;
        }
        const Patch<T> patch = read(sources);
        if constexpr (same<T, e4m3>) {
            Lines rows;
            UNROLL for (int i = 0; i < 8; i++) {
                rows.bytes[i] = {patch.words[i][0], patch.words[i][1]};
                const bool scaled = x.scales && sources[i] >= 0;
                rows.scales[i] = scaled ? x.scales[sources[i] * x.scale_row_stride + column_block * x.scale_block_stride] : 1;
            }
            if constexpr (ROWS != NONE) write_rows(rows);
            const Patch<bf16> values = dequantize(rows);
            if constexpr (SUMS) write_sums(values);
            requantize(values);
        } else {
            if constexpr (SUMS) write_sums(patch);
            Scale common = {};
            if constexpr (ROWS == PER_TILE || (COLUMNS == PER_TILE && !CHAINED)) common = patch.tile_scale();
            if constexpr (ROWS != NONE) {
                const Lines rows = patch.template quantize<ROWS, false>(common);
                write_rows(rows);
                if constexpr (CHAINED) requantize(dequantize(rows));
            }
            if constexpr (COLUMNS != NONE && !CHAINED) write_columns(patch.template quantize<COLUMNS, true>(common));
        }
    }

    INLINE void requantize(const Patch<bf16>& values) const {
        Scale common = {1, 1};
        if constexpr (COLUMNS == PER_TILE) common = values.tile_scale();
        if constexpr (COLUMNS != NONE) write_columns(values.quantize<COLUMNS, true>(common));
    }

    INLINE Patch<T> read(const int (&sources)[8]) const {
        const int first = column_block * BLOCK + column, count = x.columns - first;
        const T* from = static_cast<const T*>(x.source) + matrix / x.inner * x.outer_stride +
                        matrix % x.inner * x.inner_stride + first * x.column_stride;
        Patch<T> patch;
        if (x.aligned && count >= 8) {
            UNROLL for (int i = 0; i < 8; i++)
                if (sources[i] >= 0) read_vector(patch.words[i], from + sources[i] * x.row_stride);
        } else if (count > 0) {
            UNROLL for (int i = 0; i < 8; i++)
                if (sources[i] >= 0) read_elements(patch.words[i], from + sources[i] * x.row_stride, x.column_stride, count);
        }
        return patch;
    }

    // Each of 8 neighbouring threads writes one of the 8 scales that they share.
    static INLINE float scale_at(const Lines& lines, int index) {
        float scale = lines.scales[0];
        UNROLL for (int i = 1; i < 8; i++) scale = index == i ? lines.scales[i] : scale;
        return scale;
    }

    INLINE void write_rows(const Lines& rows) const {
        const int first = block.first_row + row, count = min(block.rows - row, 8), mine = threadIdx.x % 16;
        const float scale = scale_at(rows, mine);
        if (x.by_rows.data) {
            UNROLL for (int i = 0; i < 8; i++)
                if (i < count) x.by_rows.put(matrix, first + i, column_block, column, rows.bytes[i]);
            if (ROWS == PER_TILE ? threadIdx.x == 0 : mine < count)
                x.by_rows.put_scale(matrix, ROWS == PER_TILE ? row_block : first + mine, column_block, scale);
        }
        for (int copy = 0; ROWS != PER_TILE && copy < x.copies; copy++) {
            const int destination = mine < count ? x.scatter[(first + mine) * x.copies + copy] : -1;
            if (destination >= 0) x.scattered.put_scale(0, destination, column_block, scale);
            UNROLL for (int i = 0; i < 8; i++) {
                const int to = __shfl_sync(ALL_LANES, destination, (threadIdx.x & 16) + i);
                if (to >= 0) x.scattered.put(0, to, column_block, column, rows.bytes[i]);
            }
        }
    }

    // Goes through shared memory, so that 16 neighbouring threads write one whole line.
    INLINE void write_columns(const Lines& columns) const {
        __shared__ uint2 lines[BLOCK][16];
        const int first = column_block * BLOCK, down = threadIdx.x / 16, across = threadIdx.x % 16;
        UNROLL for (int i = 0; i < 8; i++) lines[column + i][down ^ across] = columns.bytes[i];
        if (COLUMNS == PER_TILE && threadIdx.x == 0) x.by_columns.put_scale(matrix, column_block, row_block, columns.scales[0]);
        if (COLUMNS == PER_LINE && down < 8 && first + column + down < x.columns)
            x.by_columns.put_scale(matrix, first + column + down, row_block, scale_at(columns, down));
        __syncthreads();
        UNROLL for (int i = 0; i < 8; i++) {
            const int line = 16 * i + down;
            if (first + line < x.columns) x.by_columns.put(matrix, first + line, row_block, column, lines[line][across ^ line / 8]);
        }
    }

    template <class U> INLINE void write_sums(const Patch<U>& values) const {
        const int first = column_block * BLOCK, first_row = block.first_row + row, mine = threadIdx.x % 16;
        if (x.column_sums) {
            __shared__ float of_patch[16][BLOCK];
            float sums[8] = {};
            UNROLL for (int i = 0; i < 8; i++) {
                const float weight = x.row_weights.data && row + i < live_rows ? x.row_weights.get(0, first_row + i) : 1;
                UNROLL for (int c = 0; c < 8; c++) sums[c] = fmaf(weight, values.half(values.pair(i, c / 2), c), sums[c]);
            }
            UNROLL for (int c = 0; c < 8; c++) of_patch[row / 8][column + c] = sums[c];
            __syncthreads();
            if (threadIdx.x < min(x.columns - first, BLOCK)) {
                float sum = 0;
                UNROLL for (int i = 0; i < 16; i++) sum += of_patch[i][threadIdx.x];
                x.column_sums[i64(row_block) * x.columns + first + threadIdx.x] = sum;
            }
        }
        if (x.bias_dots) {
            float bias[8];
            UNROLL for (int c = 0; c < 8; c++)
                bias[c] = first + column + c < x.columns ? x.bias.get(block.group, first + column + c) : 0;
            UNROLL for (int i = 0; i < 8; i++) {
                float dot = 0;
                UNROLL for (int c = 0; c < 8; c++) dot = fmaf(bias[c], values.half(values.pair(i, c / 2), c), dot);
                UNROLL for (int step = 1; step < 16; step *= 2) dot += __shfl_xor_sync(ALL_LANES, dot, step);
                if (mine == i && row + i < live_rows) x.bias_dots[i64(column_block) * x.rows + first_row + i] = dot;
            }
        }
    }
};
