// Folds blocks with E8M0 scales into E4M3 with one power-of-two scale for each run of 128 along a row, or for the whole
// tile. That scale comes from the largest of the old ones, so elements need only an exact product in FP16.
#pragma once
#include "coded.cuh"

template <class E> struct Fold {
    struct Arguments {
        Coded from;
        u8* data;  // [matrices, rows, pitch]
        float* scales;
        i64 scale_matrix_stride, scale_row_stride, scale_block_stride;  // If `tiled`, 128 rows count as one.
        u32 pitch;
        int tiled;
    };

    // E2M1's 6 * 2^6 is still within E4M3.
    static constexpr int HEADROOM = same<E, e2m1> ? 6 : 0;

    // Scale bytes are compared in pairs, as the exponents of BF16 values.
    static INLINE u32 larger(u32 a, u32 b) { return larger_magnitudes<bf16>(a, b); }

    static INLINE void run(const Arguments& x) {
        const CodedPatch<E, true> patch(x.from);
        u32 own[8], tops[4];
        // A block of zeros may have any scale, and must not push the others out of range.
        UNROLL for (int i = 0; i < 8; i++) {
            const u32 sizes = (patch.words[i][0] | patch.words[i][1]) & (same<E, e2m1> ? 0x77777777 : 0x7F7F7F7F);
            own[i] = sizes || patch.scales[i] == 255 ? patch.scales[i] : 0;
        }
        UNROLL for (int j = 0; j < 4; j++) tops[j] = own[2 * j] << 7 | own[2 * j + 1] << 23;
        if (x.tiled) {
            const u32 top = across_tile(larger(larger(tops[0], tops[1]), larger(tops[2], tops[3])));
            UNROLL for (int j = 0; j < 4; j++) tops[j] = top;
        } else {
            UNROLL for (int j = 0; j < 4; j++) tops[j] = across_lanes<16>(tops[j]);
        }

        u8* to = x.data + (u64(patch.matrix) * x.from.rows + patch.row) * x.pitch + patch.column;
        const int count = patch.column < x.pitch ? patch.rows : 0, kept = threadIdx.x % 16;
        float kept_scale = 0;
        UNROLL for (int i = 0; i < 8; i++, to += x.pitch) {
            // Byte 255 is at first infinite, and zero times that is NaN.
            const float top = pick(unpack<bf16>(tops[i / 2]), i % 2);
            const float scale = fmaf(top, 0, fmaxf(top * (1.f / (1 << HEADROOM)), 0x1p-126f));
            const int exponent = int(own[i]) + 127 - int(__float_as_uint(scale) >> 23);
            const float factor = fmaf(scale, 0, __uint_as_float(max(exponent, 0) << 23));
            const u32 factors = pack<f16>(factor, factor);
            const uint2 old = patch.bytes(i);
            const uint2 bytes = {products_to_e4m3(patch.halves(old, 0), patch.halves(old, 1), factors),
                                 products_to_e4m3(patch.halves(old, 2), patch.halves(old, 3), factors)};
            if (i < count) *reinterpret_cast<uint2*>(to) = bytes;
            if (i == kept) kept_scale = scale;
        }
        if (x.tiled ? threadIdx.x == 0 : kept < min(patch.rows, 8))
            x.scales[patch.matrix * x.scale_matrix_stride + patch.column_block * x.scale_block_stride +
                     (x.tiled ? patch.row_block : patch.row + kept) * x.scale_row_stride] = kept_scale;
    }

    template <int LANES> static INLINE u32 across_lanes(u32 top) {
        UNROLL for (int step = 1; step < LANES; step *= 2) top = larger(top, __shfl_xor_sync(ALL_LANES, top, step));
        return top;
    }

    static INLINE u32 across_tile(u32 top) {
        __shared__ u32 of_warp[8];
        top = across_lanes<32>(top);
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = top;
        __syncthreads();
        UNROLL for (int warp = 0; warp < 8; warp++) top = larger(top, of_warp[warp]);
        return larger(top, __byte_perm(top, 0, 0x1032));
    }
};
