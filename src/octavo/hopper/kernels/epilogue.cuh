// What all epilogues share, and the plain one. An epilogue tells the storer:
//   SLABS, ROUNDS                        how many slabs it needs, and how often a tile fills them
//   results(round)                       how many of them then hold results
//   destination(x, strip, round, slab)   where each goes, and WRITING, how
//   INPUTS, source(x, strip, slab)       what to load into the slabs first
// Each math warp has an instance of it, with:
//   begin(strip)                         before the mainloop: a place to start loads
//   scale(strip, total), bias_weight(r)  the factors on the product, and on the bias in the thread's row r
//   stage(strip, total, round)           fills the slabs
//   write(strip, slab, destination)      writes out the warp's rows of a slab that the storer leaves
#pragma once
#include "slabs.cuh"

// OVERWRITE and ADD (fp32 only) need rows of whole vectors.
// BLEND takes any strides, any beta and GELU, an element at a time.
// TRANSPOSED overwrites the transpose, which has rows of whole vectors. It needs a multiple of 64 rows of results.
enum Writing { OVERWRITE, ADD, BLEND, TRANSPOSED };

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

    template <class Arguments> static INLINE const Output* members(const Arguments&) { return nullptr; }
    template <int COUNT> INLINE void scale(const Strip&, float (&)[COUNT]) const {}
    INLINE float bias_weight(int) const { return 1; }
    INLINE void write(const Strip& strip, int slab, const Destination& to) const {
        slabs.write<false>(slab, strip, to);
    }
};

// GELU's tanh form, or its gradient, with the pre-activation that the first saves and the second reads.
struct Gelu {
    enum : i64 { NONE, FORWARD, GRADIENT } mode;
    Floats saved;
    i64 matrix_stride;

    INLINE float apply(float z, int matrix, int row, int column) const {
        Floats matrix_saved = saved;
        matrix_saved.data = static_cast<u8*>(saved.data) + matrix * matrix_stride * (saved.type == Floats::F32 ? 4 : 2);
        if (mode == FORWARD && saved.data) matrix_saved.set(row, column, z);
        const float x = mode == FORWARD ? z : matrix_saved.get(row, column);
        constexpr float LINEAR = 1.595769122f, CUBIC = 0.044715f * LINEAR;
        const float gate = sigmoid(x * fmaf(CUBIC * x, x, LINEAR));
        return z * (mode == FORWARD ? gate : fmaf(x * gate * (1 - gate), fmaf(3 * CUBIC * x, x, LINEAR), gate));
    }
};

// out = GELU(alpha * total + row weight * bias) + beta * out, rounded once.
template <class T, Writing WRITING_, int COLUMNS, int SLABS_> struct Store : EpilogueBase {
    static constexpr Writing WRITING = WRITING_;
    using Staged = Either<WRITING == BLEND, f32, T>;
    static constexpr int SLABS = SLABS_, WIDTH = 128 / sizeof(Staged), ROUNDS = COLUMNS / WIDTH / SLABS;
    static_assert(ROUNDS * SLABS * WIDTH == COLUMNS);

    struct Arguments {
        Output out;
        const Output* members;  // If not null, each group's output, in global memory.
        Floats row_weights, alphas, betas;  // The last two, where not null, are each group's.
        Gelu gelu;
        const float* guard;  // A further factor on alpha, unless null.
        float alpha, beta;
        int stacked;  // Whether each group has a matrix of its own.
    };

    const Arguments& x;
    float alpha = x.guard ? x.alpha * *x.guard : x.alpha;

    static INLINE constexpr int results(int) { return SLABS; }

    static INLINE Destination destination(const Arguments& x, const Strip& strip, int round, int slab) {
        if constexpr (WRITING == TRANSPOSED) {
            constexpr int PARTS = SLAB_ROWS / WIDTH;
            const int line = strip.column + (round * SLABS + slab) / PARTS * SLAB_ROWS;
            return {x.out, x.stacked ? strip.group : 0, strip.row + slab % PARTS * WIDTH, line - strip.row};
        }
        const int column = strip.column + (round * SLABS + slab) * WIDTH;
        if (x.members) return {x.members[strip.group], 0, column};
        return {x.out, x.stacked ? strip.group : 0, column};
    }

    static INLINE const Output* members(const Arguments& x) { return x.members; }

    INLINE void begin(const Strip& strip) { load_weights(x.row_weights, strip); }
    INLINE float bias_weight(int r) const { return weights[r]; }

    template <int COUNT> INLINE void scale(const Strip& strip, float (&total)[COUNT]) const {
        const float factor = x.alphas.data ? alpha * x.alphas.get(0, strip.group) : alpha;
        if (factor != 1) UNROLL for (int i = 0; i < COUNT; i++) total[i] *= factor;
    }

    INLINE void stage(const Strip&, const float* total, int round) const {
        if constexpr (WRITING == TRANSPOSED) slabs.put_transposed<T, SLABS>(total + round * SLABS * WIDTH / 2);
        else slabs.put<Staged, SLABS>(total + round * SLABS * WIDTH / 2);
    }

    INLINE void write(const Strip& strip, int slab, const Destination& to) const {
        if constexpr (WRITING == BLEND) blend(strip, slab, to);
        else if constexpr (WRITING != TRANSPOSED) slabs.write<WRITING == ADD>(slab, strip, to);
    }

    INLINE void blend(const Strip& strip, int slab, const Destination& to) const {
        const int column = to.column + slabs.lane, rows = column < x.out.columns ? strip.rows : 0;
        if (x.gelu.mode && !(strip.tail && x.gelu.mode == Gelu::GRADIENT))
            ROLLED for (int i = 0; i < rows; i++) {
                const u32 at = slabs.address(slab, i, 4 * slabs.lane);
                store_shared(at, x.gelu.apply(load_shared<float>(at), x.stacked * strip.group, strip.row + i, column));
            }
        const float beta = x.betas.data && !strip.tail ? x.betas.get(0, strip.group) : x.beta;
        const i64 stride = to.out.row_stride;
        ROLLED for (int first = 0; first < strip.rows; first += 8) {
            T* start = reinterpret_cast<T*>(to.out.at(to.matrix, strip.row + first, column));
            T old[8] = {};
            UNROLL for (int i = 0; i < 8; i++)
                if (beta != 0 && first + i < rows) old[i] = start[i * stride];
            UNROLL for (int i = 0; i < 8; i++) {
                const float value = load_shared<float>(slabs.address(slab, first + i, 4 * slabs.lane));
                if (first + i < rows) start[i * stride] = narrow<T>(fmaf(beta, widen(old[i]), value));
            }
        }
    }
};
