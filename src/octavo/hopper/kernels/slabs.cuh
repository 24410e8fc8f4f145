// Results leave through shared memory. Each warpgroup has its own slabs there, each 64 rows of 128 swizzled bytes.
#pragma once
#include "numbers.cuh"

constexpr int WARP_ROWS = 16, SLAB_ROWS = 64, SLAB_BYTES = SLAB_ROWS * 128;

// The map is valid only if rows are contiguous whole vectors of 16 bytes.
struct Output {
    TensorMap map;
    void* data;
    i64 matrix_stride, row_stride, column_stride;
    int columns, item_bytes;
    int first_row;  // Of all the groups' rows, the one that is this array's first.

    // For one in global memory. A whole warp calls this.
    INLINE void prefetch() const {
        if (elected()) prefetch_map(map), prefetch_line(&data);
        __syncwarp();
    }

    INLINE u8* at(int matrix, int row, int column) const {
        const i64 index = matrix * matrix_stride + (row - first_row) * row_stride + column * column_stride;
        return static_cast<u8*>(data) + index * item_bytes;
    }
};

// A warp's or a warpgroup's share of a tile. It may have no rows.
struct Strip {
    int group, row, rows, column;
    bool tail;
};

// Where a slab goes.
struct Destination {
    const Output& out;
    int matrix, column, rows_on = 0;

    INLINE int row(const Strip& strip) const { return strip.row - out.first_row + rows_on; }
};

// One math warp's 16 rows of its warpgroup's slabs.
struct Slabs {
    u32 base;
    int lane = threadIdx.x % 32;

    INLINE u32 address(int slab, int row, int byte) const {
        return base + slab * SLAB_BYTES + row * 128 + (byte ^ row % 8 * 16);
    }

    // Where the thread's pair j of row r belongs, when slabs from `first` on hold consecutive columns of T.
    template <class T> INLINE u32 pair_address(int first, int r, int j) const {
        constexpr int BYTES = 8 * sizeof(T);
        return address(first + j * BYTES / 128, 8 * r + lane / 4, j * BYTES % 128 + lane % 4 * BYTES / 4);
    }

    // Fills the first COUNT slabs from accumulators.
    template <class T, int COUNT> INLINE void put(const float* values) const {
        if constexpr (same<T, f32>) {
            UNROLL for (int i = 0; i < 8 * COUNT; i++)
                store_shared(pair_address<f32>(0, i % 2, i / 2), float2{values[2 * i], values[2 * i + 1]});
        } else {
            UNROLL for (int j = 0; j < 4 * COUNT; j++) {
                u32 pairs[4];
                UNROLL for (int i = 0; i < 4; i++) pairs[i] = pack<T>(values[8 * j + 2 * i], values[8 * j + 2 * i + 1]);
                store_matrices(address(j / 4, lane % 16, j % 4 * 32 + lane / 16 * 16), pairs);
            }
        }
    }

    // The same, but a slab's 64 lines are columns, so each warp writes a part of every line. 64 columns of fp32 take
    // two slabs: that of the warpgroup's first 32 rows, then that of the others.
    template <class T, int COUNT> INLINE void put_transposed(const float* values) const {
        const int first = threadIdx.x / 32 % 4 * WARP_ROWS;
        const Slabs whole{base - first * 128};
        if constexpr (same<T, f32>) {
            UNROLL for (int i = 0; i < 16 * COUNT; i++) {
                const int row = first % 32 + i / 2 % 2 * 8 + lane / 4;
                const u32 start = whole.address(first / 32, lane % 4 * 2 + i % 2, 4 * row);
                store_shared(start + i % 32 / 4 * 8 * 128 + i / 32 * 2 * SLAB_BYTES, values[i]);
            }
        } else {
            const u32 start = whole.address(0, lane / 16 * 8 + lane % 8, 2 * (first + lane / 8 % 2 * 8));
            UNROLL for (int j = 0; j < 4 * COUNT; j++) {
                u32 pairs[4];
                UNROLL for (int i = 0; i < 4; i++) pairs[i] = pack<T>(values[8 * j + 2 * i], values[8 * j + 2 * i + 1]);
                store_matrices_transposed(start + j * 16 * 128, pairs);
            }
        }
    }

    // Quantises the 128 values that four neighbouring lanes hold of their row r, and returns the scale.
    INLINE float put_quantized(int slab, int r, const float (&values)[32]) const {
        float maxima[4];
        UNROLL for (int i = 0; i < 32; i++)
            maxima[i % 4] = i < 4 ? fabsf(values[i]) : max_or_nan(maxima[i % 4], fabsf(values[i]));
        float amax = max_or_nan(max_or_nan(maxima[0], maxima[1]), max_or_nan(maxima[2], maxima[3]));
        UNROLL for (int step = 1; step < 4; step *= 2) amax = max_or_nan(amax, __shfl_xor_sync(ALL_LANES, amax, step));
        const Scale scale = scale_for(amax);
        UNROLL for (int j = 0; j < 16; j++) {
            const u16 pair = pack_e4m3(values[2 * j] * scale.inverse, values[2 * j + 1] * scale.inverse);
            store_shared(pair_address<e4m3>(slab, r, j), pair);
        }
        return scale.value;
    }

    // Writes, or adds as fp32, the warp's rows of a slab in vectors.
    template <bool ADD> INLINE void write(int slab, const Strip& strip, const Destination& to) const {
        const int byte = lane % 8 * 16;
        const int rows = byte < i64(to.out.columns - to.column) * to.out.item_bytes ? strip.rows : 0;
        u8* start = to.out.at(to.matrix, strip.row + to.rows_on + lane / 8, to.column) + byte;
        UNROLL for (int first = 0; first < WARP_ROWS; first += 4) {
            float4* place = reinterpret_cast<float4*>(start + first * to.out.row_stride * to.out.item_bytes);
            float4 v = load_shared<float4>(address(slab, first + lane / 8, byte));
            if (first + lane / 8 >= rows) continue;
            if constexpr (ADD) {
                const float4 old = *place;
                v = {v.x + old.x, v.y + old.y, v.z + old.z, v.w + old.w};
            }
            *place = v;
        }
    }
};
