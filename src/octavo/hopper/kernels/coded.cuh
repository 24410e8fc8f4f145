// Reads quantised matrices, in any format and with any strides. A CTA takes one 128x128 tile, in patch.cuh's patches.
#pragma once
#include "source.cuh"

struct e2m1 { u8 bits; };

enum ScaleType { NO_SCALES, F32_SCALES, E8M0_SCALES, E4M3_SCALES };

struct Coded {
    const u8* data;  // [matrices, rows, columns], with E2M1's axis halved.
    i64 matrix_stride, row_stride, column_stride;
    const u8* scales;  // Their strides count bytes.
    i64 scale_matrix_stride, scale_row_stride, scale_column_stride;
    Divisor column_blocks, row_blocks;
    int rows, columns;
    int row_shift, column_shift;  // A block's height and width, as powers of two. Each is 1, or at least 16.
    int scale_type;
    int in_vectors;  // Whether a row of a patch is one aligned access.
};

// Eight E2M1 codes as E4M3 codes of the same values.
INLINE uint2 e2m1_to_e4m3(u32 codes) {
    constexpr u32 LOW = 0x3C383000, HIGH = 0x4C484440, SIGNS = 0x80808080;
    const u32 sizes = codes & 0x77777777;
    return {__byte_perm(LOW, HIGH, sizes) | (__byte_perm(codes << 4, codes, 0x5140) & SIGNS),
            __byte_perm(LOW, HIGH, sizes >> 16) | (__byte_perm(codes << 4, codes, 0x7362) & SIGNS)};
}

// A thread's patch. The quantised axis, along which E2M1 is packed, runs ALONG_ROWS or else down the columns.
template <class E, bool ALONG_ROWS> struct CodedPatch {
    static constexpr bool PACKED = same<E, e2m1>;
    static constexpr int HEIGHT = PACKED && !ALONG_ROWS ? 4 : 8, WIDTH = PACKED && ALONG_ROWS ? 4 : 8;  // In bytes.

    u32 matrix, row_block, column_block;
    int row, column;
    int rows, columns;  // From the patch's first to the matrix's last. What lies beyond reads as zero.
    u32 words[HEIGHT][2] = {};
    u32 scales[8] = {};  // Each line's, as stored.

    INLINE CodedPatch(const Coded& from) {
        matrix = blockIdx.x;
        column_block = from.column_blocks.take(matrix), row_block = from.row_blocks.take(matrix);
        row = row_block * BLOCK + threadIdx.x / 16 * 8, column = column_block * BLOCK + threadIdx.x % 16 * 8;
        rows = from.rows - row, columns = from.columns - column;
        follow_previous_kernel();
        if (rows <= 0 || columns <= 0) return;
        read_data(from);
        if (from.scale_type == F32_SCALES) read_scales<u32>(from);
        else if (from.scale_type != NO_SCALES) read_scales<u8>(from);
    }

    INLINE void read_data(const Coded& from) {
        const u8* start = from.data + matrix * from.matrix_stride + u32(row) / (8 / HEIGHT) * from.row_stride +
                          u32(column) / (8 / WIDTH) * from.column_stride;
        if (from.in_vectors && rows >= 8 && columns >= 8) {
            UNROLL for (int i = 0; i < HEIGHT; i++, start += from.row_stride) {
                if constexpr (WIDTH == 4) words[i][0] = *reinterpret_cast<const u32*>(start);
                else read_vector<e4m3>(words[i], start);
            }
            return;
        }
        ROLLED for (int j = 0; j < WIDTH && j * (8 / WIDTH) < columns; j++, start += from.column_stride) {
            const u32 mask = WIDTH == 4 && 2 * j + 1 == columns ? 0xF : 0xFF;
            UNROLL for (int i = 0; i < HEIGHT; i++) {
                const u64 byte = u64(i * (8 / HEIGHT) < rows ? start[i * from.row_stride] & mask : 0) << 8 * j;
                words[i][0] |= u32(byte), words[i][1] |= byte >> 32;
            }
        }
    }

    template <class Stored> INLINE void read_scales(const Coded& from) {
        const u8* at = from.scales + matrix * from.scale_matrix_stride +
                       u32(row >> from.row_shift) * from.scale_row_stride +
                       u32(column >> from.column_shift) * from.scale_column_stride;
        const bool tiled = from.row_shift && from.column_shift;
        const i64 step = tiled ? 0 : ALONG_ROWS ? from.scale_row_stride : from.scale_column_stride;
        UNROLL for (int i = 0; i < 8; i++, at += step)
            if (i < (ALONG_ROWS ? rows : columns)) scales[i] = *reinterpret_cast<const Stored*>(at);
    }

    // A row's elements as FP8 codes: E5M2 if they are that, else E4M3.
    INLINE uint2 bytes(int i) const {
        if constexpr (!PACKED) return {words[i][0], words[i][1]};
        else if constexpr (ALONG_ROWS) return e2m1_to_e4m3(words[i][0]);
        else {
            const uint2 left = e2m1_to_e4m3(words[i / 2][0]), right = e2m1_to_e4m3(words[i / 2][1]);
            const u32 every_other = i % 2 ? 0x7531 : 0x6420;
            return {__byte_perm(left.x, left.y, every_other), __byte_perm(right.x, right.y, every_other)};
        }
    }

    // Elements 2j and 2j + 1 of a row's `bytes`, in FP16.
    static INLINE u32 halves(uint2 bytes, int j) {
        const u32 four = j < 2 ? bytes.x : bytes.y;
        if constexpr (same<E, e5m2>) return __byte_perm(four, 0, j % 2 ? 0x3424 : 0x1404);
        else return e4m3_to_halves(four >> j % 2 * 16);
    }
};
