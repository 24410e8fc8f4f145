// What the passes between GEMMs read. A CTA takes one 128x128 tile, in patches. With groups, a tile is a row block,
// whose rows may be gathered.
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

struct Source {
    const void* data;  // [outer, inner, rows, columns]
    i64 outer_stride, inner_stride, row_stride, column_stride;
    // The axes of the grid, fastest first. A panel is some column blocks, few enough that gathered rows stay in L2.
    Divisor panel, row_blocks, panels, inner;
    int rows, columns;
    u32 row_bytes;  // Zero unless rows can be read in vectors.
    int fill_tail;  // Whether to write zeros for the rows past the last group.
    Groups groups;
    const int* gather;  // [rows]
};

// A thread's place in the source.
struct Place {
    const Source& from;
    u32 matrix, row_block, column_block;
    RowBlock block;
    bool tail;
    int row = threadIdx.x / 16 * 8, column = threadIdx.x % 16 * 8;  // Of the patch, in the tile.
    int first_column = column_block * BLOCK;
    int live_rows = tail ? 0 : block.rows - row;  // The patch's other rows read as zero.
    int kept = threadIdx.x % 8, kept_row = block.first_row + row + kept;

    static INLINE Place of(const Source& from, u32 index) {
        const u32 in_panel = from.panel.take(index), row_block = from.row_blocks.take(index);
        const u32 column_block = from.panels.take(index) * from.panel.value + in_panel;
        follow_previous_kernel();
        RowBlock block = {0, int(row_block * BLOCK), min(int(from.rows - row_block * BLOCK), BLOCK)};
        if (from.groups.table) block = from.groups.blocks()[row_block];
        return {from, index, row_block, column_block, block, from.groups.table && block.group == from.groups.count};
    }

    // The same where there are no groups, no stack and one panel. Saying so frees registers.
    static INLINE Place in_matrix(const Source& from, u32 row_block) {
        const u32 column_block = from.panel.take(row_block);
        const int first_row = row_block * BLOCK;
        follow_previous_kernel();
        return {from, 0, row_block, column_block, {0, first_row, min(from.rows - first_row, BLOCK)}, false};
    }

    // The matrix of a stack, or the group of rows, that the tile lies in.
    INLINE u32 member() const { return matrix + block.group; }
    INLINE u32 kept_source() const { return from.gather && kept < live_rows ? from.gather[kept_row] : kept_row; }

    template <class T> INLINE Patch<T> read(u32 kept_source) const {
        u32 sources[8], outer = matrix;
        UNROLL for (int i = 0; i < 8; i++) sources[i] = from_keeper(kept_source, i);
        const u32 inner = from.inner.take(outer), first = first_column + column;
        const int count = from.columns - first;
        const T* data = static_cast<const T*>(from.data) + outer * from.outer_stride + inner * from.inner_stride;
        Patch<T> patch;
        if (from.row_bytes && count >= 8 && !block.spoilt) {
            const u8* start = reinterpret_cast<const u8*>(data + first);
            UNROLL for (int i = 0; i < 8; i++)
                if (i < live_rows) read_vector<T>(patch.words[i], start + u64(sources[i]) * from.row_bytes);
        } else if (count > 0) {
            data += first * from.column_stride;
            UNROLL for (int i = 0; i < 8; i++)
                if (i < live_rows)
                    read_elements(patch.words[i], data + sources[i] * from.row_stride, from.column_stride, count);
            // A word of ones is NaN in every type. Outside this branch, the compiler would set them on the fast path.
            if (block.spoilt)
                UNROLL for (int i = 0; i < 8; i++) {
                    UNROLL for (u32& word : patch.words[i]) word = ~0u;
                }
        }
        return patch;
    }
};
