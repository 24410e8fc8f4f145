// How results leave a math warp: through its own slabs of shared memory, each 16 rows of 128 swizzled bytes.
// No warp waits for another.
#pragma once
#include "numbers.cuh"

constexpr int SLAB_ROWS = 16, SLAB_BYTES = SLAB_ROWS * 128;

// The map is valid only if rows are contiguous whole vectors of 16 bytes.
struct Output {
    TensorMap map;
    void* data;
    i64 matrix_stride, row_stride, column_stride, columns;
    i64 streamed;  // Whether it is too large to be in L2 still when it is next read.

    template <class T> INLINE T* at(int matrix, int row, int column) const {
        return static_cast<T*>(data) + matrix * matrix_stride + row * row_stride + column * column_stride;
    }
};

// A warp's share of a tile: up to 16 rows, or none.
struct Strip { int group, row, rows, column; };

struct Slabs {
    u32 base;
    int lane = threadIdx.x % 32;

    INLINE u32 address(int slab, int row, int byte) const { return base + slab * SLAB_BYTES + row * 128 + (byte ^ row % 8 * 16); }

    // Where the thread's pair j of row r belongs, when slabs from `first` on hold consecutive columns of T.
    template <class T> INLINE u32 pair_address(int first, int r, int j) const {
        constexpr int BYTES = 8 * sizeof(T);
        return address(first + j * BYTES / 128, 8 * r + lane / 4, j * BYTES % 128 + lane % 4 * BYTES / 4);
    }

    INLINE void wait_until_free() const {
        if (elected()) wait_boxes_read<0>();
        __syncwarp();
    }

    INLINE void publish() const {
        fence_for_boxes();
        __syncwarp();
    }

    // Fills one slab from accumulators.
    template <class T> INLINE void put(int slab, const float* values) const {
        UNROLL for (int j = 0; j < 4; j++) {
            if constexpr (same<T, f32>) {
                UNROLL for (int r = 0; r < 2; r++)
                    store_shared(pair_address<f32>(slab, r, j), float2{values[4 * j + 2 * r], values[4 * j + 2 * r + 1]});
            } else {
                u32 pairs[4];
                UNROLL for (int i = 0; i < 4; i++) pairs[i] = pack<T>(values[8 * j + 2 * i], values[8 * j + 2 * i + 1]);
                store_matrices(address(slab, lane % 16, 32 * j + lane / 16 * 16), pairs);
            }
        }
    }

    // Quantises the 128 values that four neighbouring lanes hold of their row r, and returns the scale.
    INLINE float put_quantized(int slab, int r, const float (&values)[32]) const {
        float maxima[4] = {};
        UNROLL for (int i = 0; i < 32; i++) maxima[i % 4] = max_or_nan(maxima[i % 4], fabsf(values[i]));
        float amax = max_or_nan(max_or_nan(maxima[0], maxima[1]), max_or_nan(maxima[2], maxima[3]));
        UNROLL for (int step = 1; step < 4; step *= 2) amax = max_or_nan(amax, __shfl_xor_sync(ALL_LANES, amax, step));
        const Scale scale = scale_for(amax);
        UNROLL for (int j = 0; j < 16; j++)
            store_shared(pair_address<e4m3>(slab, r, j), pack_e4m3(values[2 * j] * scale.inverse, values[2 * j + 1] * scale.inverse));
        return scale.value;
    }

    // Writes, or adds, a published slab to the output. A box would spill into the next group, so short strips go by hand.
    template <class T, bool ADD = false> INLINE void send(int slab, const Output& out, int matrix, const Strip& strip, int column) const {
        if (column >= out.columns) return;
        if (strip.rows == SLAB_ROWS) {
            const u64 policy = cache_policy(out.streamed);
            if (!elected()) return;
            if constexpr (ADD) add_box(out.map, column, strip.row, matrix, address(slab, 0, 0), policy);
            else store_box(out.map, column, strip.row, matrix, address(slab, 0, 0), policy);
            return;
        }
        column += lane % 8 * 16 / sizeof(T);
        ROLLED for (int first = 0; first < strip.rows; first += 4) {
            const int row = first + lane / 8;
            if (row >= strip.rows || column >= out.columns) continue;
            float4* to = reinterpret_cast<float4*>(out.at<T>(matrix, strip.row + row, column));
            float4 v = load_shared<float4>(address(slab, row, lane % 8 * 16));
            if constexpr (ADD) {
                const float4 old = *to;
                v = {v.x + old.x, v.y + old.y, v.z + old.z, v.w + old.w};
            }
            *to = v;
        }
    }

    INLINE void commit() const {
        if (elected()) commit_boxes();
    }
};

// COUNT accumulators pass through SLABS slabs as T, in as many rounds as that takes.
template <class T, int COUNT, int SLABS> struct Rounds {
    static constexpr int WIDTH = 128 / sizeof(T), NEEDED = 2 * COUNT / WIDTH, LAST = NEEDED - SLABS;
    static_assert(NEEDED % SLABS == 0);

    // The first column of a slab of the last round.
    static INLINE int offset(int slab) { return (LAST + slab) * WIDTH; }

    // The last round stays in the slabs, unpublished. `deliver(slab, first column)` gets the slabs of those before.
    template <class Deliver> static INLINE void stage(const Slabs& slabs, const float* values, Deliver deliver) {
        UNROLL for (int first = 0; first < NEEDED; first += SLABS) {
            slabs.wait_until_free();
            UNROLL for (int slab = 0; slab < SLABS; slab++) slabs.put<T>(slab, values + (first + slab) * WIDTH / 2);
            if (first == LAST) break;
            slabs.publish();
            ROLLED for (int slab = 0; slab < SLABS; slab++) {
                deliver(slab, (first + slab) * WIDTH);
                __syncwarp();
            }
            slabs.commit();
        }
    }
};
