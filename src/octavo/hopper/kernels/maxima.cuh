// The largest magnitudes of whole rows, columns and matrices, for scales that span more than a tile.
// They are fp32, and compared as integers, so a NaN wins and the order of the CTAs does not matter.
#pragma once
#include "source.cuh"

// Each is null, or was cleared. A member is a matrix of a stack, or a group of rows.
struct Maxima { u32 *rows /* [matrices, rows] */, *columns /* [members, columns] */, *whole /* [members] */; };

// A thread's maxima over each row and each column of its patch. 16-bit values stay in pairs.
template <class T> struct Tops {
    static constexpr int WORDS = 2 * sizeof(T);
    u32 of_row[8] = {}, of_column[WORDS] = {};

    static INLINE u32 larger(u32 a, u32 b) {
        if constexpr (same<T, f32>) return max(a & 0x7FFFFFFF, b & 0x7FFFFFFF);
        else return larger_magnitudes<T>(a, b);
    }

    static INLINE u32 magnitude(u32 word, int half) {
        if constexpr (!same<T, f32>) word = __float_as_uint(pick(unpack<T>(word), half));
        return word & 0x7FFFFFFF;
    }

    static INLINE u32 of_both(u32 word) { return max(magnitude(word, 0), magnitude(word, 1)); }

    INLINE void add(int row, const u32 (&words)[WORDS], u32* columns) {
        UNROLL for (int j = 0; j < WORDS; j++) {
            of_row[row] = larger(of_row[row], words[j]);
            columns[j] = larger(columns[j], words[j]);
        }
    }

    INLINE void add(const Patch<T>& patch) {
        UNROLL for (int i = 0; i < 8; i++) add(i, patch.words[i], of_column);
    }

    INLINE u32 own() const {
        u32 top = 0;
        UNROLL for (int i = 0; i < 8; i++) top = larger(top, of_row[i]);
        return of_both(top);
    }

    // The whole CTA calls the rest.
    INLINE void publish(const Maxima& to, const Place& at, int width) const {
        if (to.rows) publish_rows(to.rows + i64(at.matrix) * at.from.rows, at);
        if (to.columns) publish_columns(to.columns + i64(at.member()) * width, at, of_column);
        if (to.whole) publish_whole(to.whole + at.member(), own());
    }

    INLINE void publish_rows(u32* to, const Place& at) const {
        u32 tops[8];
        UNROLL for (int i = 0; i < 8; i++) tops[i] = of_row[i];
        // At each step a lane hands over the half of its rows that it does not keep.
        UNROLL for (int count = 4; count; count /= 2) {
            const bool upper = threadIdx.x & count;
            UNROLL for (int j = 0; j < count; j++) {
                const u32 low = tops[j], high = tops[j + count];
                tops[j] = larger(upper ? high : low, __shfl_xor_sync(ALL_LANES, upper ? low : high, count));
            }
        }
        const u32 top = of_both(larger(tops[0], __shfl_xor_sync(ALL_LANES, tops[0], 8)));
        if (threadIdx.x % 16 < 8 && at.kept < at.live_rows) atomicMax(to + at.kept_row, top);
    }

    static INLINE void publish_columns(u32* to, const Place& at, const u32* columns) {
        alignas(16) __shared__ u32 of_patch[16][16 * WORDS];
        const int t = threadIdx.x;
        UNROLL for (int j = 0; j < WORDS; j++) of_patch[t / 16][t % 16 * WORDS + j] = columns[j];
        __syncthreads();
        if (t < min(at.from.columns - at.first_column, BLOCK)) {
            u32 top = 0;
            UNROLL for (int i = 0; i < 16; i++) top = larger(top, of_patch[i][t * WORDS / 8]);
            atomicMax(to + at.first_column + t, magnitude(top, t % 2));
        }
    }

    static INLINE void publish_whole(u32* to, u32 top) {
        __shared__ u32 of_warp[8];
        UNROLL for (int step = 1; step < 32; step *= 2) top = max(top, __shfl_xor_sync(ALL_LANES, top, step));
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = top;
        __syncthreads();
        if (threadIdx.x) return;
        UNROLL for (int warp = 1; warp < 8; warp++) top = max(top, of_warp[warp]);
        atomicMax(to, top);
    }
};

// Goes backwards: L2 may still hold the end of what the kernel before wrote, and the next one starts where this ends.
template <class T> struct FindMaxima {
    struct Arguments {
        Source source;
        Maxima maxima;
    };

    static INLINE void run(const Arguments& x) {
        const Place at = Place::of(x.source, gridDim.x - 1 - blockIdx.x);
        if (at.tail) return;
        Tops<T> tops;
        tops.add(at.read<T>(at.kept_source()));
        tops.publish(x.maxima, at, x.source.columns);
    }
};

struct Clear {
    struct Arguments {
        u32* words;
        i64 count;
    };

    static INLINE void run(const Arguments& x) {
        follow_previous_kernel();
        const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
        if (index < x.count) x.words[index] = 0;
    }
};
