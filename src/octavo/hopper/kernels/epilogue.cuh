// What all epilogues share, and the plain one. An epilogue belongs to one math warp, and has:
//   SLABS, RESULTS        how many slabs it needs, and how many of them it leaves results in
//   begin(strip)          before the mainloop: a place to start loads
//   FETCHES, fetch(strip) loads into the slabs, once the last tile's results have been sent
//   scale(total)          before the bias is added
//   bias_weight(r)        the factor on the bias in the thread's row r
//   stage(strip, total)   fills the slabs
//   send(strip, slab)     writes one out
#pragma once
#include "groups.cuh"
#include "slabs.cuh"

struct EpilogueBase {
    static constexpr bool FETCHES = false;
    Slabs slabs;
    u32 barrier;  // The warp's own, with one arrival a phase.
    float weights[2] = {1, 1};

    INLINE bool has_row(const Strip& strip, int r) const { return 8 * r + slabs.lane / 4 < strip.rows; }
    INLINE int row(const Strip& strip, int r) const { return strip.row + 8 * r + slabs.lane / 4; }

    INLINE void load_weights(const Floats& from, const Strip& strip) {
        UNROLL for (int r = 0; r < 2; r++)
            if (from.data && has_row(strip, r)) weights[r] = from.get(0, row(strip, r));
    }

    INLINE float bias_weight(int) const { return 1; }
    template <int COUNT> INLINE void scale(float (&)[COUNT]) const {}
};

// OVERWRITE and ADD (fp32 only) go by boxes. BLEND takes any strides and any beta, an element at a time.
enum Writing { OVERWRITE, ADD, BLEND };

// out = alpha * total + row weight * bias + beta * out, rounded once.
template <class T, Writing WRITING, int COLUMNS, int SLABS_> struct Store : EpilogueBase {
    static constexpr int SLABS = SLABS_, RESULTS = SLABS;
    using Staging = Rounds<Either<WRITING == BLEND, f32, T>, COLUMNS / 2, SLABS>;

    struct Arguments {
        Output out;
        Floats row_weights;
        const float* guard;  // A further factor on alpha, unless null.
        float alpha, beta;
        int stacked;  // Whether each group has a matrix of its own.
    };

    const Arguments& x;
    float alpha = x.guard ? x.alpha * *x.guard : x.alpha;

    INLINE void begin(const Strip& strip) {
        load_weights(x.row_weights, strip);
        // L2 does the adding, and is slow at it while it waits for memory.
        if (WRITING == ADD && strip.rows > 0 && elected())
            UNROLL for (int offset = 0; offset < COLUMNS; offset += Staging::WIDTH)
                prefetch_box(x.out.map, strip.column + offset, strip.row, matrix(strip));
        __syncwarp();
    }

    INLINE float bias_weight(int r) const { return weights[r]; }

    template <int COUNT> INLINE void scale(float (&total)[COUNT]) const {
        if (alpha != 1) UNROLL for (int i = 0; i < COUNT; i++) total[i] *= alpha;
    }

    INLINE void stage(const Strip& strip, const float* total) const {
        Staging::stage(slabs, total, [&](int slab, int offset) { write(strip, slab, offset); });
    }

    INLINE void send(const Strip& strip, int slab) const { write(strip, slab, Staging::offset(slab)); }

    INLINE int matrix(const Strip& strip) const { return x.stacked ? strip.group : 0; }

    INLINE void write(const Strip& strip, int slab, int offset) const {
        if constexpr (WRITING == BLEND) blend(slab, matrix(strip), strip, strip.column + offset);
        else slabs.send<T, WRITING == ADD>(slab, x.out, matrix(strip), strip, strip.column + offset);
    }

    INLINE void blend(int slab, int matrix, const Strip& strip, int column) const {
        const int rows = column + slabs.lane < x.out.columns ? strip.rows : 0;
        ROLLED for (int first = 0; first < strip.rows; first += 8) {
            T* to = x.out.template at<T>(matrix, strip.row + first, column + slabs.lane);
            T old[8] = {};
            UNROLL for (int i = 0; i < 8; i++)
                if (x.beta != 0 && first + i < rows) old[i] = to[i * x.out.row_stride];
            UNROLL for (int i = 0; i < 8; i++) {
                const float value = load_shared<float>(slabs.address(slab, first + i, 4 * slabs.lane));
                if (first + i < rows) to[i * x.out.row_stride] = narrow<T>(fmaf(x.beta, widen(old[i]), value));
            }
        }
    }
};
