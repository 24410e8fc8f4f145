// Gathers lines of several matrices side by side, into the rows that one collective sends. A warp takes a row.
#pragma once
#include "numbers.cuh"

struct PackCargo {
    static constexpr int PARTS = 4, WARPS = 8;

    // Strides count bytes, and an element has 1 << shift of them.
    struct Part {
        const u8* data;
        i64 row_stride, column_stride, first_word, bytes;
        int shift;
        u32 padding;  // Bits to set in each of its words, in a row of padding.
    };

    struct Arguments {
        Part parts[PARTS];
        const i64 *lines, *places;  // With `places` [lines, ranks], each rank has `room` rows, and the rest is padding.
        u32* out;
        i64 rows, words, vectors;  // So many vectors of the first part can be read whole.
        int ranks, room;
    };

    static INLINE void run(const Arguments& x) {
        const i64 row = i64(blockIdx.x) * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
        follow_previous_kernel();
        if (row >= x.rows) return;
        const i64 line = x.lines[row];
        const bool padding = x.places && x.places[line * x.ranks + row / x.room] != row;
        u32* const out = x.out + row * x.words;

        const uint4* const from = reinterpret_cast<const uint4*>(x.parts[0].data + line * x.parts[0].row_stride);
        for (i64 first = lane; first < x.vectors; first += 4 * 32) {
            uint4 held[4] = {};
            UNROLL for (int i = 0; i < 4; i++)
                if (first + 32 * i < x.vectors) held[i] = from[first + 32 * i];
            UNROLL for (int i = 0; i < 4; i++)
                if (first + 32 * i < x.vectors) reinterpret_cast<uint4*>(out)[first + 32 * i] = held[i];
        }
        for (i64 at = 4 * x.vectors + lane; at < x.words; at += 32) {
            u32 word = 0;
            UNROLL for (int p = 0; p < PARTS; p++) {
                const Part& part = x.parts[p];
                const i64 first = 4 * (at - part.first_word);
                if (first < 0 || first >= part.bytes) continue;
                if (padding) word = part.padding;
                UNROLL for (int i = 0; i < 4; i++) {
                    const i64 column = (first + i) >> part.shift, byte = i & ((1 << part.shift) - 1);
                    if (first + i < part.bytes)
                        word |= u32(part.data[line * part.row_stride + column * part.column_stride + byte]) << 8 * i;
                }
            }
            out[at] = word;
        }
    }
};
