// The pass between GEMMs. A CTA reads one 128x128 tile once, and writes whatever the next GEMMs need of it:
//   its rows in E4M3, also scattered to the token's experts; its columns in E4M3; the partial sums that biases need.
// The source is of any float type, or rows in E4M3. With groups, a tile is a row block, whose rows may be gathered.
#pragma once
#include "groups.cuh"
#include "patch.cuh"

// Divides numbers below 2^31 by multiplying.
struct Divisor {
    u32 value, multiplier, shift;

    // Returns the remainder, and leaves the quotient.
    INLINE u32 take(u32& number) const {
        const u32 before = number;
        number = u64(number) * multiplier >> shift;
        return before - number * value;
    }
};

// Where quantised lines go. A line is a row or a column, and a block is 128 of its elements.
struct Target {
    u8* data;
    i64 matrix_stride, block_stride;
    u32 line_stride, length;  // A line's length counts its padding.
    float* scales;            // May be null. Under PER_TILE, 128 lines count as one.
    i64 scale_matrix_stride, scale_line_stride, scale_block_stride;

    INLINE u8* at(u32 matrix, u32 line, u32 block, u32 offset) const {
        return data + matrix * matrix_stride + block * block_stride + (u64(line) * line_stride + offset);
    }

    INLINE void put(u8* start, u32 lines_on, uint2 bytes) const {
        *reinterpret_cast<uint2*>(start + u64(lines_on) * line_stride) = bytes;
    }

    INLINE void put_scale(u32 matrix, u32 line, u32 block, float scale) const {
        if (scales)
            scales[matrix * scale_matrix_stride + line * scale_line_stride + block * scale_block_stride] = scale;
    }
};

struct QuantizeArguments {
    const void* source;  // [outer, inner, rows, columns]
    i64 outer_stride, inner_stride, row_stride, column_stride;
    const float* scales;  // Of an E4M3 source's rows; null counts as 1.
    i64 scale_row_stride, scale_block_stride;
    // The axes of the grid, fastest first. A panel is some column blocks, few enough that gathered rows stay in L2.
    Divisor panel, row_blocks, panels, inner;
    int rows, columns;
    u32 row_bytes;  // Zero unless rows can be read in vectors.
    int fill_tail;  // Whether to write zeros for the rows past the last group.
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
    u32 matrix, row_block, column_block;
    RowBlock block;
    bool tail;
    int row = threadIdx.x / 16 * 8, column = threadIdx.x % 16 * 8;  // Of the patch, in the tile.
    int first_column = column_block * BLOCK;
    int live_rows = tail ? 0 : block.rows - row;  // The patch's other rows read as zero.
    int kept = threadIdx.x % 8, kept_row = block.first_row + row + kept;

    static INLINE void run(const Arguments& x) {
        u32 index = blockIdx.x;
        const u32 in_panel = x.panel.take(index), row_block = x.row_blocks.take(index), panel = x.panels.take(index);
        follow_previous_kernel();
        RowBlock block = {0, int(row_block * BLOCK), min(int(x.rows - row_block * BLOCK), BLOCK)};
        if (x.groups.table) block = x.groups.blocks()[row_block];
        const bool tail = x.groups.table && block.group == x.groups.count;
        if (tail && !x.fill_tail) return;
        Quantize{x, index, row_block, panel * x.panel.value + in_panel, block, tail}.convert();
    }

    INLINE void convert() const {
        const u32 source = x.gather && kept < live_rows ? x.gather[kept_row] : kept_row;
        if constexpr (same<T, e4m3>) {
            Lines rows;
            const i64 at = source * x.scale_row_stride + column_block * x.scale_block_stride;
            rows.scale = x.scales && kept < live_rows ? x.scales[at] : 1;
            const Patch<T> patch = read(source);
            UNROLL for (int i = 0; i < 8; i++) rows.bytes[i] = {patch.words[i][0], patch.words[i][1]};
            if constexpr (ROWS != NONE) write_rows(rows);
            if constexpr (SUMS || COLUMNS != NONE) {
                const Patch<bf16> values = dequantize(rows);
                if constexpr (SUMS) write_sums(values);
                requantize(values);
            }
        } else {
            const Patch<T> patch = read(source);
            Scale common = {};
            if constexpr (ROWS == PER_TILE || (COLUMNS == PER_TILE && !CHAINED)) common = patch.tile_scale();
            if constexpr (ROWS != NONE) {
                const Lines rows = patch.template quantize<ROWS, false>(common);
                write_rows(rows);
                if constexpr (CHAINED) requantize(dequantize(rows));
            }
            if constexpr (COLUMNS != NONE && !CHAINED) write_columns(patch.template quantize<COLUMNS, true>(common));
            if constexpr (SUMS) write_sums(patch);
        }
    }

    INLINE void requantize(const Patch<bf16>& values) const {
        Scale common = {1, 1};
        if constexpr (COLUMNS == PER_TILE) common = values.tile_scale();
        if constexpr (COLUMNS != NONE) write_columns(values.quantize<COLUMNS, true>(common));
    }

    INLINE Patch<T> read(u32 kept_source) const {
        u32 sources[8], outer = matrix;
        UNROLL for (int i = 0; i < 8; i++) sources[i] = from_keeper(kept_source, i);
        const u32 inner = x.inner.take(outer), first = first_column + column;
        const int count = x.columns - first;
        const T* from = static_cast<const T*>(x.source) + outer * x.outer_stride + inner * x.inner_stride;
        Patch<T> patch;
        if (x.row_bytes && count >= 8) {
            const u8* start = reinterpret_cast<const u8*>(from + first);
            UNROLL for (int i = 0; i < 8; i++)
                if (i < live_rows) read_vector<T>(patch.words[i], start + u64(sources[i]) * x.row_bytes);
        } else if (count > 0) {
            from += first * x.column_stride;
            UNROLL for (int i = 0; i < 8; i++)
                if (i < live_rows)
                    read_elements(patch.words[i], from + sources[i] * x.row_stride, x.column_stride, count);
        }
        return patch;
    }

    INLINE void write_rows(const Lines& rows) const {
        const int count = block.rows - row;
        const bool keeper = threadIdx.x % 16 < 8 && kept < count;
        if (x.by_rows.data) {
            u8* start = x.by_rows.at(matrix, block.first_row + row, column_block, column);
            const int lines = first_column + column < x.by_rows.length ? count : 0;
            UNROLL for (int i = 0; i < 8; i++)
                if (i < lines) x.by_rows.put(start, i, rows.bytes[i]);
            if (ROWS == PER_TILE ? threadIdx.x == 0 : keeper)
                x.by_rows.put_scale(matrix, ROWS == PER_TILE ? row_block : kept_row, column_block, rows.scale);
        }
        if (ROWS == PER_TILE || !x.copies) return;
        u8* start = x.scattered.at(0, 0, column_block, column);
        const int* destinations = x.scatter + kept_row * x.copies;
        const bool inside = first_column + column < x.scattered.length;
        _Pragma("unroll 2") for (int copy = 0; copy < x.copies; copy++) {
            const int destination = keeper ? destinations[copy] : -1;
            if (destination >= 0) x.scattered.put_scale(0, destination, column_block, rows.scale);
            UNROLL for (int i = 0; i < 8; i++) {
                const int to = from_keeper(destination, i);
                if (to >= 0 && inside) x.scattered.put(start, to, rows.bytes[i]);
            }
        }
    }

    // Goes through shared memory, so that 16 neighbouring threads write one whole line.
    INLINE void write_columns(const Lines& columns) const {
        __shared__ uint2 lines[BLOCK][16];
        const int t = threadIdx.x, down = t / 16, across = t % 16;
        UNROLL for (int i = 0; i < 8; i++) lines[column + i][down ^ across] = columns.bytes[i];
        const u32 scale_line = COLUMNS == PER_TILE ? column_block : first_column + t;
        if (COLUMNS == PER_TILE ? t == 0 : COLUMNS == PER_LINE && t < min(x.columns - first_column, BLOCK))
            x.by_columns.put_scale(matrix, scale_line, row_block, columns.scale);
        __syncthreads();
        u8* start = x.by_columns.at(matrix, first_column + row, row_block, column);
        const int count = row_block * BLOCK + column < x.by_columns.length ? x.columns - first_column - row : 0;
        UNROLL for (int i = 0; i < 8; i++) {
            const uint2 bytes = lines[row + i][across ^ down];
            if (i < count) x.by_columns.put(start, i, bytes);
        }
    }

    template <class U> INLINE void write_sums(const Patch<U>& values) const {
        if (x.column_sums) {
            __shared__ float of_patch[16][BLOCK];
            const float kept_weight = x.row_weights.data && kept < live_rows ? x.row_weights.get(0, kept_row) : 1;
            float sums[8] = {};
            UNROLL for (int i = 0; i < 8; i++) {
                const float weight = from_keeper(kept_weight, i);
                UNROLL for (int c = 0; c < 8; c++) sums[c] = fmaf(weight, values.at(i, c), sums[c]);
            }
            UNROLL for (int c = 0; c < 8; c++) of_patch[row / 8][column + c] = sums[c];
            __syncthreads();
            if (threadIdx.x < min(x.columns - first_column, BLOCK)) {
                float sum = 0;
                UNROLL for (int i = 0; i < 16; i++) sum += of_patch[i][threadIdx.x];
                x.column_sums[i64(row_block) * x.columns + first_column + threadIdx.x] = sum;
            }
        }
        if (x.bias_dots) {
            float bias[8];
            const int first = first_column + column;
            UNROLL for (int c = 0; c < 8; c++) bias[c] = first + c < x.columns ? x.bias.get(block.group, first + c) : 0;
            UNROLL for (int i = 0; i < 8; i++) {
                float dot = 0;
                UNROLL for (int c = 0; c < 8; c++) dot = fmaf(bias[c], values.at(i, c), dot);
                UNROLL for (int step = 1; step < 16; step *= 2) dot += __shfl_xor_sync(ALL_LANES, dot, step);
                if (threadIdx.x % 16 == i && i < live_rows) x.bias_dots[i64(column_block) * x.rows + kept_row] = dot;
            }
        }
    }
};
