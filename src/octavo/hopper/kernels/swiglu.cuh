// The epilogues that apply SwiGLU or another `Gate`, or its gradient, and quantise the results for the next GEMM.
// With s a row's routing weight, h = (gate, up) and a = f(gate) * up. Each half of h is padded to a multiple of 128.
#pragma once
#include "epilogue.cuh"
#include "gates.cuh"
#include "levels.cuh"

struct SwigluArguments {
    Output h, activation /* s * a */, gradient /* dh */;
    Floats row_weights;
    float *activation_scales, *gradient_scales, *weight_partials, *h_steps;  // Each [column blocks, rows].
    int rows, half;  // `half` is the width of the gate, padded.

    INLINE i64 at(int column, int row) const { return i64(column / BLOCK) * rows + row; }

    // `offset` counts through the strip's 128 gates, then its 128 ups.
    INLINE Destination in_h(const Strip& strip, int offset) const {
        return {h, 0, offset / BLOCK * half + strip.column + offset % BLOCK};
    }
};

// The tile's two passes are gate and up. Rounds h to T, and writes s * a from the rounded values.
// It writes h as H, which is T, or u8 for `Levels`.
template <class T, class Gate, class H> struct Swiglu : EpilogueBase {
    static constexpr int H_SLABS = same<H, u8> ? 2 : 4, SLABS = H_SLABS + 1;
    static constexpr int WIDTH = 128 / sizeof(H), ROUNDS = 2 * BLOCK / WIDTH / H_SLABS;
    struct Arguments : SwigluArguments, Gate {};
    const Arguments& x;

    static INLINE constexpr int results(int round) { return round == ROUNDS - 1 ? SLABS : H_SLABS; }

    static INLINE Destination destination(const Arguments& x, const Strip& strip, int round, int slab) {
        if (slab == H_SLABS) return {x.activation, 0, strip.column};
        return x.in_h(strip, (round * H_SLABS + slab) * WIDTH);
    }

    INLINE void begin(const Strip& strip) { load_weights(x.row_weights, strip); }

    INLINE void put_levels(const Strip& strip, const float* total, int r) const {
        UNROLL for (int half = 0; half < 2; half++) {
            u32 pairs[16];
            const float* own = total + 64 * half + 2 * r;
            UNROLL for (int j = 0; j < 16; j++) pairs[j] = pack<T>(own[4 * j], own[4 * j + 1]);
            const Levels levels = Levels::of<T>(pairs);
            levels.write(slabs, half, r);
            if (slabs.lane % 4 == 0 && x.h_steps && has_row(strip, r))
                x.h_steps[x.at(half * x.half + strip.column, row(strip, r))] = levels.step;
            __syncwarp();
        }
    }

    INLINE void stage(const Strip& strip, const float* total, int round) const {
        if constexpr (!same<H, u8>) slabs.put<T, H_SLABS>(total + round * H_SLABS * WIDTH / 2);
        if (round < ROUNDS - 1) return;
        float scales[2];
        UNROLL for (int r = 0; r < 2; r++) {
            if constexpr (same<H, u8>) put_levels(strip, total, r);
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
// Each quantised row overwrites the row of h that it came from. T is u8 for `Levels`.
template <class T, class Gate> struct SwigluGradient : EpilogueBase {
    static constexpr int WIDTH = 128 / sizeof(T), PER_HALF = BLOCK / WIDTH, INPUTS = 2 * PER_HALF;
    static constexpr int SLABS = same<T, u8> ? 3 : INPUTS;
    struct Arguments : SwigluArguments, Gate {};
    const Arguments& x;
    float steps[2][2] = {};  // By row, then gate and up.

    static INLINE constexpr int results(int) { return 3; }
    static INLINE Destination source(const Arguments& x, const Strip& strip, int slab) {
        return x.in_h(strip, slab * WIDTH);
    }

    static INLINE Destination destination(const Arguments& x, const Strip& strip, int, int slab) {
        return {slab < 2 ? x.gradient : x.activation, 0, slab % 2 * x.half + strip.column};
    }

    INLINE void begin(const Strip& strip) {
        if constexpr (!same<T, u8>) load_weights(x.row_weights, strip);
        else UNROLL for (int i = 0; i < 4; i++)
            if (has_row(strip, i / 2))
                steps[i / 2][i % 2] = x.h_steps[x.at(i % 2 * x.half + strip.column, row(strip, i / 2))];
    }

    // Returns a function that gives the thread's pair j of the gates or the ups of row r.
    INLINE auto pairs(int half, int r) const {
        if constexpr (same<T, u8>) {
            const Levels levels = Levels::read(slabs, half, r, steps[r][half]);
            return [=](int j) { return float2{levels.value(2 * j), levels.value(2 * j + 1)}; };
        } else {
            return [=](int j) {
                const u32 address = slabs.pair_address<T>(half * PER_HALF, r, j);
                if constexpr (same<T, f32>) return load_shared<float2>(address);
                else return unpack<T>(load_shared<u32>(address));
            };
        }
    }

    INLINE void stage(const Strip& strip, const float* total, int) const {
        UNROLL for (int r = 0; r < 2; r++) {
            float d_gate[32], d_up[32], weighted[32], dots[2] = {};
            const auto of_gates = pairs(0, r), of_ups = pairs(1, r);
            UNROLL for (int j = 0; j < 16; j++) {
                const float2 gates = of_gates(j), ups = of_ups(j);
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
                if constexpr (!same<T, u8>) x.weight_partials[at] = dot;  // A dense MLP's rows have no weights.
            }
        }
    }
};
