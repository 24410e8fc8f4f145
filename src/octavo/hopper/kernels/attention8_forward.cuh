// The forward pass of 8-bit attention, in the order of attention_forward.cuh. It streams k by tokens and v by channels.
//
// A row's weights in a step are scaled so that the largest is 448, which E4M3 holds exactly.
#pragma once
#include "attention8_rows.cuh"

template <class T, bool COPIES> struct Attention8Forward {
    using Arguments = AttentionArguments;
    using Feed = AttentionFeed<64, 64, 0, BLOCK, 2, 4, 4, false, 0, true>;
    static constexpr u32 SHARED_BYTES = Feed::BYTES;
    static constexpr float LOG2_448 = 8.807354922f;

    static INLINE void run(const Arguments& x) { Feed{x, dynamic_shared()}.template run<Attention8Forward>(); }

    Feed& feed;
    int warp;

    // For each row, the thread's share of a sum of weights, which count in units of 2^base.
    struct Weights { float bases[2], sums[2]; };
    struct Step : Weights { float value_scale; };

    INLINE void init() const {}
    INLINE void finish() const {}

    INLINE void work(const Job& job) {
        float out[64] = {}, factors[2];
        Weights all = {{-0x1p127f, -0x1p127f}, {0, 0}};
        if (job.steps > 0) attend(job, out, all);
        const Job whole = feed.current();
        UNROLL for (int r = 0; r < 2; r++) {
            float total = all.sums[r];
            UNROLL for (int bit = 1; bit < 4; bit *= 2) total += __shfl_xor_sync(ALL_LANES, total, bit);
            const i64 at = whole.head * feed.x.kept_stride + (whole.kept + whole.row + thread_row(warp) + 8 * r);
            if (threadIdx.x % 4 == 0) feed.x.lse[at] = total == 0 ? infinity() : all.bases[r] + fast_log2(total);
            factors[r] = total == 0 ? 0 : fast_reciprocal(total);
        }
        feed.x.out[0].template write<T, BLOCK, COPIES>(whole, warp, out, {factors[0], factors[1]}, feed.x.copy);
    }

    INLINE void attend(const Job& job, float* out, Weights& all) {
        float scores[64], part[64];
        u32 products[64], quads[16];
        const float exponent = feed.own_scales(job, 0).x * feed.x.exponent;
        feed.own.wait_full();
        feed.first.wait_full();
        start_integers<BLOCK>(products, feed.own_tile(0), warp, feed.first_tile());
        mma_wait();
        Step last = soften(job, job.first, exponent, products, scores);
        pack_quads<BLOCK>(quads, scores);
        ROLLED for (int step = 1; step < job.steps; step++) {
            feed.first.wait_full();
            feed.second.wait_full();
            start_integers<BLOCK>(products, feed.own_tile(0), warp, feed.first_tile());
            start_quads<BLOCK, false>(part, quads, feed.second_tile());
            mma_wait_but<1>();
            const Step next = soften(job, job.first + step * BLOCK, exponent, products, scores);
            hold_order();  // The assembler would wait for the sum first.
            add(out, all, part, last);
            pack_quads<BLOCK>(quads, scores);
            last = next;
        }
        Feed::release(feed.own);
        feed.second.wait_full();
        start_quads<BLOCK, false>(part, quads, feed.second_tile());
        add(out, all, part, last);
    }

    INLINE Step soften(const Job& job, int column, float own_exponent, u32* products, float* scores) const {
        take_integers<BLOCK, true>(scores, products, job, warp, column);
        const float4 scales = feed.step_scales();
        const float exponent = exponent_of(own_exponent, scales.x);
        Feed::release(feed.first);
        Step step;
        step.value_scale = scales.w;
        UNROLL for (int r = 0; r < 2; r++) {
            const float top = row_max(__uint_as_float(positive_max(scores, r))), base = fmaf(top, exponent, -LOG2_448);
            step.bases[r] = top == 0 ? -infinity() : fmaf(-BIAS, exponent, base);
            float sums[2];
            UNROLL for (int i = 0; i < 32; i++) {
                float& score = scores[i / 2 * 4 + 2 * r + i % 2];
                score = fast_exp2(fmaf(score, exponent, -base));
                sums[i % 2] = i < 2 ? score : sums[i % 2] + score;
            }
            step.sums[r] = sums[0] + sums[1];
        }
        pin<64>(scores);
        return step;
    }

    // A row's base is raised only for a step far above it, which after the first is rare.
    INLINE void add(float* out, Weights& all, float* part, const Step& step) const {
        mma_wait();
        Feed::release(feed.second);
        const auto far = [&](int r) { return step.bases[r] > all.bases[r] + 16; };
        if (__any_sync(ALL_LANES, far(0) || far(1))) {
            UNROLL for (int r = 0; r < 2; r++) {
                const float base = far(r) ? step.bases[r] : all.bases[r], shrink = fast_exp2(all.bases[r] - base);
                UNROLL for (int i = 0; i < 32; i++) out[i / 2 * 4 + 2 * r + i % 2] *= shrink;
                all.sums[r] *= shrink, all.bases[r] = base;
            }
        }
        float units[2];
        UNROLL for (int r = 0; r < 2; r++) {
            units[r] = fast_exp2(step.bases[r] - all.bases[r]);
            all.sums[r] = fmaf(step.sums[r], units[r], all.sums[r]);
        }
        promote(out, part, {units[0] * step.value_scale, units[1] * step.value_scale});
    }
};
