// The epilogues that apply SwiGLU and its gradient, and quantise the results for the next GEMM.
// With s a row's routing weight, h = (gate, up) and a = silu(gate) * up. Each half of h is padded to a multiple of 128.
#pragma once
#include "epilogue.cuh"

INLINE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-1.442695041f * x)); }

struct SwigluArguments {
    Output h, activation /* s * a */, gradient /* dh */;
    Floats row_weights;
    float *activation_scales, *gradient_scales, *weight_partials;  // Each [column blocks, rows].
    int rows, half;                                                // `half` is the width of the gate, padded.

    INLINE i64 at(int column, int row) const { return i64(column / BLOCK) * rows + row; }
};

// The tile's two passes are gate and up. Writes h rounded to T, and s * a from the rounded values.
template <class T> struct Swiglu : EpilogueBase {
    static constexpr int H_SLABS = 4, SLABS = H_SLABS + 1, RESULTS = SLABS;
    using Staging = Rounds<T, 128, H_SLABS>;
    using Arguments = SwigluArguments;
    const Arguments& x;

    INLINE void begin(const Strip& strip) { load_weights(x.row_weights, strip); }

    INLINE void send_h(const Strip& strip, int slab, int offset) const {
        slabs.send<T>(slab, x.h, 0, strip, offset / BLOCK * x.half + strip.column + offset % BLOCK);
    }

    INLINE void send(const Strip& strip, int slab) const {
        if (slab < H_SLABS) send_h(strip, slab, Staging::offset(slab));
        else slabs.send<e4m3>(slab, x.activation, 0, strip, strip.column);
    }

    INLINE void stage(const Strip& strip, const float* total) const {
        Staging::stage(slabs, total, [&](int slab, int offset) { send_h(strip, slab, offset); });
        float scales[2];
        UNROLL for (int r = 0; r < 2; r++) {
            float weighted[32];
            UNROLL for (int j = 0; j < 16; j++) {
                const int i = 4 * j + 2 * r;
                const float2 gate = round_to<T>(total[i], total[i + 1]), up = round_to<T>(total[64 + i], total[65 + i]);
                weighted[2 * j] = gate.x * sigmoid(gate.x) * up.x * weights[r];
                weighted[2 * j + 1] = gate.y * sigmoid(gate.y) * up.y * weights[r];
            }
            scales[r] = slabs.put_quantized(H_SLABS, r, weighted);
        }
        const int r = slabs.lane % 4;
        if (r < 2 && has_row(strip, r)) x.activation_scales[x.at(strip.column, row(strip, r))] = r ? scales[1] : scales[0];
    }
};

// The tile is G = dy W. Reads h back, and writes dh, s * a, and the tile's share of ds = <G, a>.
// Each quantised row overwrites the row of h that it came from.
template <class T> struct SwigluGradient : EpilogueBase {
    static constexpr int WIDTH = 128 / sizeof(T), PER_HALF = BLOCK / WIDTH, SLABS = 2 * PER_HALF, RESULTS = 3;
    static constexpr bool FETCHES = true;
    using Arguments = SwigluArguments;
    const Arguments& x;
    u32 parity = 0;

    INLINE void begin(const Strip& strip) { load_weights(x.row_weights, strip); }

    INLINE void fetch(const Strip& strip) const {
        slabs.publish();
        if (elected()) {
            wait_boxes_read<0>();
            barrier_expect(barrier, SLABS * SLAB_BYTES);
            UNROLL for (int i = 0; i < SLABS; i++)
                load_box(slabs.address(i, 0, 0), x.h.map, i / PER_HALF * x.half + strip.column + i % PER_HALF * WIDTH,
                         strip.row, 0, barrier, cache_policy(x.h.streamed));
        }
        __syncwarp();
    }

    INLINE float2 read(int first_slab, int r, int j) const {
        if constexpr (same<T, f32>) return load_shared<float2>(slabs.pair_address<T>(first_slab, r, j));
        else return unpack<T>(load_shared<u32>(slabs.pair_address<T>(first_slab, r, j)));
    }

    INLINE void send(const Strip& strip, int slab) const {
        slabs.send<e4m3>(slab, slab < 2 ? x.gradient : x.activation, 0, strip, slab % 2 * x.half + strip.column);
    }

    INLINE void stage(const Strip& strip, const float* total) {
        barrier_wait(barrier, parity);
        parity ^= 1;
        UNROLL for (int r = 0; r < 2; r++) {
            float d_gate[32], d_up[32], weighted[32], dots[2] = {};
            UNROLL for (int j = 0; j < 16; j++) {
                const float2 gates = read(0, r, j), ups = read(PER_HALF, r, j);
                UNROLL for (int c = 0; c < 2; c++) {
                    const float gate = c ? gates.y : gates.x, up = c ? ups.y : ups.x, g = total[4 * j + 2 * r + c];
                    const float sig = sigmoid(gate), silu = gate * sig, a = silu * up, d_a = g * weights[r];
                    dots[c] = fmaf(g, a, dots[c]);
                    weighted[2 * j + c] = a * weights[r];
                    d_up[2 * j + c] = d_a * silu;
                    d_gate[2 * j + c] = d_a * up * (sig + fmaf(-silu, sig, silu));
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
