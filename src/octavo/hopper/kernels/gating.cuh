// The passes of experts whose GEMMs cannot quantise in an epilogue, since a scale spans many tiles or there is none.
// Each writes 16-bit rows in whole vectors, and the two with a `Gate` also find the maxima of what they write.
// With s a row's routing weight, h = (gate, up) and a = f(gate) * up.
#pragma once
#include "gates.cuh"
#include "maxima.cuh"

// The source's rows, gathered, in a contiguous matrix.
template <class T> struct Gather {
    struct Arguments {
        Source source;
        T* out;
    };

    static INLINE void run(const Arguments& x) {
        const Place at = Place::of(x.source, blockIdx.x);
        const Patch<T> patch = at.read<T>(at.kept_source());
        const int column = at.first_column + at.column, rows = column < x.source.columns ? at.live_rows : 0;
        T* start = x.out + i64(at.block.first_row + at.row) * x.source.columns + column;
        UNROLL for (int i = 0; i < 8; i++)
            if (i < rows) write_vector(start + i64(i) * x.source.columns, patch.words[i]);
    }
};

// Writes s * a. With GRADIENT it reads G = dy W, and writes dh and the tile's share of ds = <G, a>.
template <class T, bool GRADIENT, class Gate> struct Gating {
    static constexpr int HALVES = GRADIENT ? 2 : 1, AT_ONCE = 4;

    struct Arguments : Gate {
        Source gate;  // The first half of h, which is contiguous, as are `out` and `g`.
        Maxima maxima;
        Floats row_weights;
        T* out;
        const T* g;
        float* weight_partials;  // [column blocks, rows]
    };

    static INLINE void run(const Arguments& x) {
        const Place at = Place::of(x.gate, gridDim.x - 1 - blockIdx.x);
        if (at.tail) return;
        const i64 width = x.gate.columns, first_row = at.block.first_row + at.row;
        const int column = at.first_column + at.column, rows = column < width ? at.live_rows : 0;
        const T* h = static_cast<const T*>(x.gate.data) + first_row * 2 * width + column;
        T* out = x.out + first_row * HALVES * width + column;
        const float kept_weight = x.row_weights.data && at.kept < at.live_rows ? x.row_weights.get(0, at.kept_row) : 1;
        Tops<T> tops;
        u32 up_columns[4] = {};
        float kept_dot = 0;
        UNROLL for (int first = 0; first < 8; first += AT_ONCE) {
            u32 gates[AT_ONCE][4] = {}, ups[AT_ONCE][4] = {}, gs[AT_ONCE][4] = {};
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                if (first + i >= rows) continue;
                read(gates[i], h + (first + i) * 2 * width);
                read(ups[i], h + (first + i) * 2 * width + width);
                if constexpr (GRADIENT) read(gs[i], x.g + (first_row + first + i) * width + column);
            }
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                const int row = first + i;
                const float weight = from_keeper(kept_weight, row);
                float dot = 0;
                UNROLL for (int j = 0; j < 4; j++) apply(x, gates[i][j], ups[i][j], gs[i][j], weight, dot);
                if (row < rows) {
                    tops.add(row, gates[i], tops.of_column);
                    write_vector(out + row * HALVES * width, gates[i]);
                    if constexpr (GRADIENT) tops.add(row, ups[i], up_columns);
                    if constexpr (GRADIENT) write_vector(out + row * HALVES * width + width, ups[i]);
                }
                if constexpr (GRADIENT) {
                    UNROLL for (int step = 1; step < 16; step *= 2) dot += __shfl_xor_sync(ALL_LANES, dot, step);
                    if (row == at.kept) kept_dot = dot;
                }
            }
        }
        tops.publish(x.maxima, at, HALVES * width);
        if constexpr (GRADIENT) {
            if (threadIdx.x % 16 < 8 && at.kept < at.live_rows)
                x.weight_partials[i64(at.column_block) * x.gate.rows + at.kept_row] = kept_dot;
            if (!x.maxima.columns) return;
            __syncthreads();
            Tops<T>::publish_columns(x.maxima.columns + (2 * at.member() + 1) * width, at, up_columns);
        }
    }

    static INLINE void read(u32* words, const T* from) { read_vector<T>(words, reinterpret_cast<const u8*>(from)); }

    // Replaces a pair of gates by s * a; or a pair of gates and one of ups by their gradients.
    static INLINE void apply(const Gate& form, u32& gates, u32& ups, u32 gs, float weight, float& dot) {
        float first[2], second[2];
        UNROLL for (int c = 0; c < 2; c++) {
            const float gate = pick(unpack<T>(gates), c), up = pick(unpack<T>(ups), c), g = pick(unpack<T>(gs), c);
            const auto t = form.terms(gate, up);
            const float a = t.f * t.up, d_a = g * weight;
            first[c] = GRADIENT ? d_a * t.up * t.slope() : a * weight;
            second[c] = d_a * t.by_up();
            dot = fmaf(g, a, dot);
        }
        gates = pack<T>(first[0], first[1]);
        ups = pack<T>(second[0], second[1]);
    }
};
