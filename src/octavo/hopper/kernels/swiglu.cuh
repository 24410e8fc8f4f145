// The epilogues that apply SwiGLU or another `Gate`, or its gradient, and quantise the results for the next GEMM.
// With s a row's routing weight, h = (gate, up) and a = f(gate) * up. Each half of h is padded to a multiple of 128.
#pragma once
#include "epilogue.cuh"
#include "gates.cuh"

struct SwigluArguments {
    Output h, activation /* s * a */, gradient /* dh */;
    Floats row_weights;
    float *activation_scales, *gradient_scales, *weight_partials;  // Each [column blocks, rows].
    int rows, half;                                                // `half` is the width of the gate, padded.

    INLINE i64 at(int column, int row) const { return i64(column / BLOCK) * rows + row; }

    // `offset` counts through the strip's 128 gates, then its 128 ups.
    INLINE Destination in_h(const Strip& strip, int offset) const {
        return {h, 0, offset / BLOCK * half + strip.column + offset % BLOCK};
    }
};

// The tile's two passes are gate and up. Writes h rounded to T, and s * a from the rounded values.
template <class T, class Gate> struct Swiglu : EpilogueBase {
    static constexpr int H_SLABS = 4, SLABS = H_SLABS + 1;
    static constexpr int WIDTH = 128 / sizeof(T), ROUNDS = 2 * BLOCK / WIDTH / H_SLABS;
    struct Arguments : SwigluArguments, Gate {};
    const Arguments& x;

    static INLINE constexpr int results(int round) { return round == ROUNDS - 1 ? SLABS : H_SLABS; }

    static INLINE Destination destination(const Arguments& x, const Strip& strip, int round, int slab) {
        if (slab == H_SLABS) return {x.activation, 0, strip.column};
        return x.in_h(strip, (round * H_SLABS + slab) * WIDTH);
    }

    INLINE void begin(const Strip& strip) { load_weights(x.row_weights, strip); }

    INLINE void stage(const Strip& strip, const float* total, int round) const {
        slabs.put<T, H_SLABS>(total + round * H_SLABS * WIDTH / 2);
        if (round < ROUNDS - 1) return;
        float scales[2];
        UNROLL for (int r = 0; r < 2; r++) {
            float weighted[32];
            UNROLL for (int j = 0; j < 16; j++) {
                const int i = 4 * j + 2 * r;
                const float2 gate = round_to<T>(total[i], total[i + 1]), up = round_to<T>(total[64 + i], total[65 + i]);
                const auto even = x.terms(gate.x, up.x);
                weighted[2 * j] = even.f * even.up * weights[r];
                const auto odd = x.terms(gate.y, up.y);
                weighted[2 * j + 1] = odd.f * odd.up * weights[r];
            }
            scales[r] = slabs.put_quantized(H_SLABS, r, weighted);
        }
        const int r = slabs.lane % 4;
        if (r < 2 && has_row(strip, r))
            x.activation_scales[x.at(strip.column, row(strip, r))] = r ? scales[1] : scales[0];
    }
};

// The tile is G = dy W. Reads h back, and writes dh, s * a, and the tile's share of ds = <G, a>.
// Each quantised row overwrites the row of h that it came from.
template <class T, class Gate> struct SwigluGradient : EpilogueBase {
    static constexpr int WIDTH = 128 / sizeof(T), PER_HALF = BLOCK / WIDTH, SLABS = 2 * PER_HALF, INPUTS = SLABS;
    struct Arguments : SwigluArguments, Gate {};
    const Arguments& x;

    static INLINE constexpr int results(int) { return 3; }
    static INLINE Destination source(const Arguments& x, const Strip& strip, int slab) {
        return x.in_h(strip, slab * WIDTH);
    }

    static INLINE Destination destination(const Arguments& x, const Strip& strip, int, int slab) {
        return {slab < 2 ? x.gradient : x.activation, 0, slab % 2 * x.half + strip.column};
    }

    INLINE void begin(const Strip& strip) { load_weights(x.row_weights, strip); }

    INLINE float2 read(int first_slab, int r, int j) const {
        if constexpr (same<T, f32>) return load_shared<float2>(slabs.pair_address<T>(first_slab, r, j));
        else return unpack<T>(load_shared<u32>(slabs.pair_address<T>(first_slab, r, j)));
    }

    INLINE void stage(const Strip& strip, const float* total, int) const {
        UNROLL for (int r = 0; r < 2; r++) {
            float d_gate[32], d_up[32], weighted[32], dots[2] = {};
            UNROLL for (int j = 0; j < 16; j++) {
                const float2 gates = read(0, r, j), ups = read(PER_HALF, r, j);
                UNROLL for (int c = 0; c < 2; c++) {
                    const float gate = pick(gates, c), up = pick(ups, c), g = total[4 * j + 2 * r + c];
                    const auto t = x.terms(gate, up);
                    const float a = t.f * t.up, d_a = g * weights[r];
                    dots[c] = fmaf(g, a, dots[c]);
                    weighted[2 * j + c] = a * weights[r];
                    d_up[2 * j + c] = d_a * t.by_up();
                    d_gate[2 * j + c] = d_a * t.up * t.slope();
                }
            }
            float dot = dots[0] + dots[1];
            UNROLL for (int step = 1; step < 4; step *= 2) dot += __shfl_xor_sync(ALL_LANES, dot, step);
            __syncwarp();
            const float gate_scale = slabs.put_quantized(0, r, d_gate), up_scale = slabs.put_quantized(1, r, d_up);
            const float scale = slabs.put_quantized(2, r, weighted);
            if (slabs.lane % 4 == 0 && has_row(strip, r)) {
                const i64 at = x.at(strip.column, row(strip, r));
                x.gradient_scales[at] = gate_scale;
                x.gradient_scales[x.at(x.half, 0) + at] = up_scale;
                x.activation_scales[at] = scale;
                x.weight_partials[at] = dot;
            }
        }
    }
};
