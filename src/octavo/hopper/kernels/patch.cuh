// A 128x128 tile in the registers of 256 threads. Thread t holds the 8x8 patch at row 8 (t / 16) and column 8 (t % 16),
// so it has 8 neighbouring bytes of a quantised row, and as many of a quantised column.
//
// Instructions, more than bytes, limit a pass over FP8. So what concerns a whole row, such as its scale or its address,
// is worked out by one thread, the row's keeper, and shared: thread t keeps row t % 8 of its patch.
#pragma once
#include "numbers.cuh"

enum Scaling { NONE, PER_LINE, PER_TILE, UNCHANGED, GIVEN };

template <class T> INLINE T from_keeper(T value, int row) { return __shfl_sync(ALL_LANES, value, row, 16); }

// Eight rows, or eight columns, of a patch in E4M3. `scale` is that of the kept row, or of the tile's column t.
struct Lines {
    uint2 bytes[8];
    float scale;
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

template <class T> INLINE void read_vector(u32* words, const u8* from) {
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

INLINE void write_vector(void* to, const u32 (&words)[4]) {
    *static_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
}

// Values stay packed as they came, which halves the registers and so doubles the loads in flight.
template <class T> struct Patch {
    u32 words[8][2 * sizeof(T)] = {};

    INLINE float at(int row, int column) const {
        if constexpr (same<T, f32>) return __uint_as_float(words[row][column]);
        else return pick(unpack<T>(words[row][column / 2]), column % 2);
    }

    // Maxima are taken of two 16-bit keys at a time: here, those of columns 2j and 2j + 1. An fp32 value's key is its
    // high half with a sticky last bit, which gives the same scale.
    INLINE u32 keys(int row, int j) const {
        if constexpr (same<T, f32>) {
            const u32 a = words[row][2 * j], b = words[row][2 * j + 1];
            return __byte_perm(a, b, 0x7632) | (a << 16 ? 1 : 0) | (b << 16 ? 0x10000 : 0);
        } else {
            return words[row][j];
        }
    }

    using Key = Either<same<T, f16>, f16, bf16>;
    static INLINE u32 larger(u32 a, u32 b) { return larger_magnitudes<Key>(a, b); }
    static INLINE Scale scale_of(u16 key) { return scale_for(fabsf(widen(Key{key}))); }
    static INLINE u32 with_lane(u32 mine, u32 sent, int step) {
        return larger(mine, __shfl_xor_sync(ALL_LANES, sent, step));
    }

    INLINE Scale kept_row_scale() const {
        u32 rows[8], pairs[4];
        UNROLL for (int i = 0; i < 8; i++)
            rows[i] = larger(larger(keys(i, 0), keys(i, 1)), larger(keys(i, 2), keys(i, 3)));
        UNROLL for (int j = 0; j < 4; j++) {
            const u32 even = rows[2 * j], odd = rows[2 * j + 1];
            pairs[j] = larger(__byte_perm(even, odd, 0x5410), __byte_perm(even, odd, 0x7632));
        }
        // At each step a lane hands over the half of its rows that it does not keep.
        UNROLL for (int count = 2; count; count /= 2) {
            const bool upper = threadIdx.x & 2 * count;
            UNROLL for (int j = 0; j < count; j++) {
                const u32 low = pairs[j], high = pairs[j + count];
                pairs[j] = with_lane(upper ? high : low, upper ? low : high, 2 * count);
            }
        }
        pairs[0] = with_lane(pairs[0], pairs[0], 1);
        return scale_of(with_lane(pairs[0], pairs[0], 8) >> threadIdx.x % 2 * 16);
    }

    // Two keys, of which one is the patch's largest.
    INLINE u32 top() const {
        return larger(larger(down_columns(0), down_columns(1)), larger(down_columns(2), down_columns(3)));
    }

    INLINE Scale tile_scale() const {
        __shared__ u32 of_warp[8];
        u32 top = this->top();
        UNROLL for (int step = 1; step < 32; step *= 2) top = with_lane(top, top, step);
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = top;
        __syncthreads();
        UNROLL for (int warp = 0; warp < 8; warp++) top = larger(top, of_warp[warp]);
        return scale_of(larger(top, top >> 16));
    }

    INLINE u32 down_columns(int j) const {
        u32 top = keys(0, j);
        UNROLL for (int row = 1; row < 8; row++) top = larger(top, keys(row, j));
        return top;
    }

    // Returns the scale of the tile's column t, in the first 128 threads.
    INLINE float column_scales(float (&inverses)[8]) const {
        alignas(16) __shared__ u32 of_patch[16][BLOCK / 2];
        alignas(16) __shared__ float of_column[BLOCK];
        const int t = threadIdx.x;
        reinterpret_cast<uint4*>(of_patch)[t] = {down_columns(0), down_columns(1), down_columns(2), down_columns(3)};
        __syncthreads();
        Scale scale = {};
        if (t < BLOCK) {
            u32 top = 0;
            UNROLL for (int i = 0; i < 16; i++) top = larger(top, of_patch[i][t / 2]);
            scale = scale_of(top >> t % 2 * 16);
            of_column[t] = scale.inverse;
        }
        __syncthreads();
        UNROLL for (int i = 0; i < 8; i++) inverses[i] = of_column[t % 16 * 8 + i];
        return scale.value;
    }

    // `common` is the scale of all lines, unless each has its own.
    template <Scaling SCALING, bool COLUMNS> INLINE Lines quantize(Scale common) const {
        float inverses[8];
        if constexpr (SCALING == PER_LINE && COLUMNS) common.value = column_scales(inverses);
        if constexpr (SCALING == PER_LINE && !COLUMNS) common = kept_row_scale();
        Lines lines;
        lines.scale = common.value;
        UNROLL for (int line = 0; line < 8; line++) {
            float inverse = common.inverse;
            if constexpr (SCALING == PER_LINE) inverse = COLUMNS ? inverses[line] : from_keeper(inverse, line);
            float v[8];
            UNROLL for (int i = 0; i < 8; i++) v[i] = (COLUMNS ? at(i, line) : at(line, i)) * inverse;
            lines.bytes[line] = {pack_e4m3(v[0], v[1], v[2], v[3]), pack_e4m3(v[4], v[5], v[6], v[7])};
        }
        return lines;
    }

    // Multiplies line i by factors[i] + poison, which is zero or NaN.
    template <class E, bool COLUMNS> INLINE Lines cast(const float* factors, float poison) const {
        Lines lines = {};
        UNROLL for (int line = 0; line < 8; line++) {
            const float factor = factors[line] + poison;
            float v[8];
            UNROLL for (int i = 0; i < 8; i++) v[i] = (COLUMNS ? at(i, line) : at(line, i)) * factor;
            lines.bytes[line] = {pack_fp8<E>(v), pack_fp8<E>(v + 4)};
        }
        return lines;
    }
};

// BF16 holds an E4M3 value times a power of two exactly.
INLINE Patch<bf16> dequantize(const Lines& rows) {
    Patch<bf16> patch;
    UNROLL for (int row = 0; row < 8; row++) {
        const float scale = from_keeper(rows.scale, row);
        UNROLL for (int j = 0; j < 4; j++) {
            const float2 v = unpack_e4m3((j < 2 ? rows.bytes[row].x : rows.bytes[row].y) >> j % 2 * 16);
            patch.words[row][j] = pack<bf16>(v.x * scale, v.y * scale);
        }
    }
    return patch;
}
