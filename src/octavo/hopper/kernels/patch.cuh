// A 128x128 tile in the registers of 256 threads. Thread t holds the 8x8 patch at row 8 (t / 16) and column 8 (t % 16),
// so it has 8 neighbouring bytes of a quantised row, and as many of a quantised column.
#pragma once
#include "numbers.cuh"

enum Scaling { NONE, PER_LINE, PER_TILE, UNCHANGED };

// Eight rows, or eight columns, of a patch in E4M3.
struct Lines {
    uint2 bytes[8];
    float scales[8];
};

// Reads 8 elements of a row as whole words, with zeros after the first `count`.
template <class T> INLINE void read_elements(u32* words, const T* from, i64 stride, int count) {
    constexpr int PER_WORD = 4 / sizeof(T);
    UNROLL for (int i = 0; i < 8; i++) {
        if (i >= count) continue;
        if constexpr (same<T, f32>) words[i] = __float_as_uint(from[i * stride]);
        else words[i / PER_WORD] |= u32(from[i * stride].bits) << i % PER_WORD * (32 / PER_WORD);
    }
}

template <class T> INLINE void read_vector(u32* words, const T* from) {
    if constexpr (sizeof(T) == 1) {
        const uint2 v = *reinterpret_cast<const uint2*>(from);
        words[0] = v.x, words[1] = v.y;
    } else {
        UNROLL for (int i = 0; i < int(sizeof(T)) / 2; i++) {
            const uint4 v = reinterpret_cast<const uint4*>(from)[i];
            words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
        }
    }
}

// Values stay packed as they came, which halves the registers and so doubles the loads in flight.
template <class T> struct Patch {
    u32 words[8][2 * sizeof(T)] = {};

    INLINE float2 pair(int row, int j) const {
        if constexpr (same<T, f32>) return {__uint_as_float(words[row][2 * j]), __uint_as_float(words[row][2 * j + 1])};
        else return unpack<T>(words[row][j]);
    }

    // A pair's magnitudes as 16-bit keys, which order as integers with NaN on top. An fp32 key is the high half with
    // a sticky last bit, which gives the same scale.
    INLINE u32 keys(int row, int j) const {
        if constexpr (same<T, f32>) {
            const u32 a = words[row][2 * j], b = words[row][2 * j + 1];
            return (__byte_perm(a, b, 0x7632) & 0x7FFF7FFF) | (a << 16 ? 1 : 0) | (b << 16 ? 0x10000 : 0);
        } else {
            return words[row][j] & 0x7FFF7FFF;
        }
    }

    // The largest keys of rows 2j and 2j + 1, across the tile.
    INLINE void row_maxima(u32 (&maxima)[4]) const {
        UNROLL for (int j = 0; j < 4; j++) {
            u32 both[2] = {};
            UNROLL for (int i = 0; i < 8; i++) both[i / 4] = max_u16x2(both[i / 4], keys(2 * j + i / 4, i % 4));
            maxima[j] = max_u16x2(__byte_perm(both[0], both[1], 0x5410), __byte_perm(both[0], both[1], 0x7632));
            UNROLL for (int step = 1; step < 16; step *= 2)
                maxima[j] = max_u16x2(maxima[j], __shfl_xor_sync(ALL_LANES, maxima[j], step));
        }
    }

    // The largest keys of columns 2j and 2j + 1, down the tile.
    INLINE void column_maxima(u32 (&maxima)[4]) const {
        __shared__ uint4 of_warp[8][16];
        UNROLL for (int j = 0; j < 4; j++) {
            maxima[j] = 0;
            UNROLL for (int row = 0; row < 8; row++) maxima[j] = max_u16x2(maxima[j], keys(row, j));
            maxima[j] = max_u16x2(maxima[j], __shfl_xor_sync(ALL_LANES, maxima[j], 16));
        }
        if (threadIdx.x % 32 < 16) of_warp[threadIdx.x / 32][threadIdx.x % 16] = {maxima[0], maxima[1], maxima[2], maxima[3]};
        __syncthreads();
        UNROLL for (int warp = 0; warp < 8; warp++) {
            const uint4 v = of_warp[warp][threadIdx.x % 16];
            const u32 other[4] = {v.x, v.y, v.z, v.w};
            UNROLL for (int j = 0; j < 4; j++) maxima[j] = max_u16x2(maxima[j], other[j]);
        }
    }

    INLINE Scale tile_scale() const {
        __shared__ u32 of_warp[8];
        u32 top = 0;
        UNROLL for (int i = 0; i < 32; i++) top = max_u16x2(top, keys(i / 4, i % 4));
        UNROLL for (int step = 1; step < 32; step *= 2) top = max_u16x2(top, __shfl_xor_sync(ALL_LANES, top, step));
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = top;
        __syncthreads();
        UNROLL for (int warp = 0; warp < 8; warp++) top = max_u16x2(top, of_warp[warp]);
        return scale_for(magnitudes(max_u16x2(top, top >> 16)).x);
    }

    static INLINE float2 magnitudes(u32 two_keys) {
        if constexpr (same<T, f16>) return unpack<f16>(two_keys);
        else return unpack<bf16>(two_keys);
    }

    // `common` is the scale of all lines, unless each has its own.
    template <Scaling SCALING, bool COLUMNS> INLINE Lines quantize(Scale common) const {
        u32 maxima[4];
        if constexpr (SCALING == PER_LINE && COLUMNS) column_maxima(maxima);
        if constexpr (SCALING == PER_LINE && !COLUMNS) row_maxima(maxima);
        Lines lines;
        UNROLL for (int line = 0; line < 8; line++) {
            Scale scale = common;
            if constexpr (SCALING == PER_LINE) scale = scale_for(half(magnitudes(maxima[line / 2]), line));
            float v[8];
            UNROLL for (int i = 0; i < 8; i++)
                v[i] = (COLUMNS ? half(pair(i, line / 2), line) : half(pair(line, i / 2), i)) * scale.inverse;
            lines.bytes[line] = {pack_e4m3(v[0], v[1], v[2], v[3]), pack_e4m3(v[4], v[5], v[6], v[7])};
            lines.scales[line] = scale.value;
        }
        return lines;
    }

    static INLINE float half(float2 both, int i) { return i % 2 ? both.y : both.x; }
};

// BF16 holds an E4M3 value times a power of two exactly.
INLINE Patch<bf16> dequantize(const Lines& rows) {
    Patch<bf16> patch;
    UNROLL for (int row = 0; row < 8; row++)
        UNROLL for (int j = 0; j < 4; j++) {
            const float2 v = unpack_e4m3((j < 2 ? rows.bytes[row].x : rows.bytes[row].y) >> j % 2 * 16);
            patch.words[row][j] = pack<bf16>(v.x * rows.scales[row], v.y * rows.scales[row]);
        }
    return patch;
}
