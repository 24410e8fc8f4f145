// What all epilogues share, and the plain one. An epilogue tells the storer:
//   SLABS, ROUNDS                        how many slabs it needs, and how often a tile fills them
//   results(round)                       how many of them then hold results
//   destination(x, strip, round, slab)   where each goes, and WRITING, how
//   INPUTS, source(x, strip, slab)       what to load into the slabs first
// Each math warp has an instance of it, with:
//   begin(strip)                         before the mainloop: a place to start loads
//   scale(total), bias_weight(r)         the factors on the product, and on the bias in the thread's row r
//   stage(strip, total, round)           fills the slabs
//   write(strip, slab, destination)      writes out the warp's rows of a slab that the storer leaves
#pragma once
#include "slabs.cuh"

// OVERWRITE and ADD (fp32 only) need rows of whole vectors. BLEND takes any strides and any beta, an element at a time.
enum Writing { OVERWRITE, ADD, BLEND };

struct EpilogueBase {
    static constexpr int ROUNDS = 1, INPUTS = 0;
    static constexpr Writing WRITING = OVERWRITE;
    Slabs slabs;
    float weights[2] = {1, 1};

    INLINE bool has_row(const Strip& strip, int r) const { return 8 * r + slabs.lane / 4 < strip.rows; }
    INLINE int row(const Strip& strip, int r) const { return strip.row + 8 * r + slabs.lane / 4; }

    INLINE void load_weights(const Floats& from, const Strip& strip) {
        UNROLL for (int r = 0; r < 2; r++)
            if (from.data && has_row(strip, r)) weights[r] = from.get(0, row(strip, r));
    }

    template <int COUNT> INLINE void scale(float (&)[COUNT]) const {}
    INLINE float bias_weight(int) const { return 1; }
    INLINE void write(const Strip& strip, int slab, const Destination& to) const {
        slabs.write<false>(slab, strip, to);
    }
};

// out = alpha * total + row weight * bias + beta * out, rounded once.
template <class T, Writing WRITING_, int COLUMNS, int SLABS_> struct Store : EpilogueBase {
    static constexpr Writing WRITING = WRITING_;
    using Staged = Either<WRITING == BLEND, f32, T>;
    static constexpr int SLABS = SLABS_, WIDTH = 128 / sizeof(Staged), ROUNDS = COLUMNS / WIDTH / SLABS;
    static_assert(ROUNDS * SLABS * WIDTH == COLUMNS);

    struct Arguments {
        Output out;
        Floats row_weights;
        const float* guard;  // A further factor on alpha, unless null.
        float alpha, beta;
        int stacked;  // Whether each group has a matrix of its own.
    };

    const Arguments& x;
    float alpha = x.guard ? x.alpha * *x.guard : x.alpha;

    static INLINE constexpr int results(int) { return SLABS; }

    static INLINE Destination destination(const Arguments& x, const Strip& strip, int round, int slab) {
        return {x.out, x.stacked ? strip.group : 0, strip.column + (round * SLABS + slab) * WIDTH};
    }

    INLINE void begin(const Strip& strip) { load_weights(x.row_weights, strip); }
    INLINE float bias_weight(int r) const { return weights[r]; }

    template <int COUNT> INLINE void scale(float (&total)[COUNT]) const {
        if (alpha != 1) UNROLL for (int i = 0; i < COUNT; i++) total[i] *= alpha;
    }

    INLINE void stage(const Strip&, const float* total, int round) const {
        slabs.put<Staged, SLABS>(total + round * SLABS * WIDTH / 2);
    }

    INLINE void write(const Strip& strip, int slab, const Destination& to) const {
        if constexpr (WRITING == BLEND) blend(strip, slab, to);
        else slabs.write<WRITING == ADD>(slab, strip, to);
    }

    INLINE void blend(const Strip& strip, int slab, const Destination& to) const {
        const int column = to.column + slabs.lane, rows = column < x.out.columns ? strip.rows : 0;
        ROLLED for (int first = 0; first < strip.rows; first += 8) {
            T* start = reinterpret_cast<T*>(x.out.at(to.matrix, strip.row + first, column));
            T old[8] = {};
            UNROLL for (int i = 0; i < 8; i++)
                if (x.beta != 0 && first + i < rows) old[i] = start[i * x.out.row_stride];
            UNROLL for (int i = 0; i < 8; i++) {
                const float value = load_shared<float>(slabs.address(slab, first + i, 4 * slabs.lane));
                if (first + i < rows) start[i * x.out.row_stride] = narrow<T>(fmaf(x.beta, widen(old[i]), value));
            }
        }
    }
};
