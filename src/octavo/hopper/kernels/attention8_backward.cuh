// The backward pass of 8-bit attention: one kernel for dq, and then one for dk and dv. Every sum has a fixed order.
//
// The second has no registers to add up each step's products apart, so it needs one scale for all of a job's weights,
// and one for its scores' gradients. The first sees them all, and leaves their `peaks` for each tile of keys.
#pragma once
#include "attention8_rows.cuh"

// A job owns q and dy by tokens. It streams both slabs of k, and v by tokens.
template <class T> struct Attention8Queries {
    using Arguments = AttentionArguments;
    using Feed = AttentionFeed<128, 64, 64, BLOCK, 2, 3, 3, false, 0, true>;
    static constexpr u32 SHARED_BYTES = Feed::BYTES;

    static INLINE void run(const Arguments& x) { Feed{x, dynamic_shared()}.template run<Attention8Queries>(); }

    Feed& feed;
    int warp;

    struct Rows { float lse[2], means[2], exponent, q_scale, dy_scale; };

    INLINE void init() const {}
    INLINE void finish() const {}

    INLINE void work(const Job& job) {
        float dq[64] = {};
        if (job.steps > 0) reduce(job, dq);
        feed.x.out[0].template write<T, BLOCK>(feed.current(), warp, dq, {feed.x.scale, feed.x.scale});
    }

    // A step's product for dq starts with the next one's scores, and is added while those are made.
    INLINE void reduce(const Job& job, float* dq) {
        const Arguments& x = feed.x;
        const i64 at = job.head * x.kept_stride + (job.kept + job.row + thread_row(warp));
        const float2 q = feed.own_scales(job, 0), dy = feed.own_scales(job, 1);
        const Rows rows = {{x.lse[at], x.lse[at + 8]}, {x.means[at], x.means[at + 8]}, q.x * x.exponent, q.y, dy.x};
        const int tile = x.streams[0].tile(job.other_head, job.other_start + job.first);
        float part[64];
        u32 products[64], quads[16];
        feed.own.wait_full();
        feed.first.wait_full();
        start_integers<BLOCK>(products, feed.own_tile(0), warp, feed.first_tile());
        float2 units = slopes(job, job.first, tile, rows, products, part, quads);
        ROLLED for (int step = 1; step < job.steps; step++) {
            auto last = feed.first;
            start_quads<BLOCK, false>(part, quads, feed.first_tile() + SLAB_BYTES);
            feed.first.advance();
            feed.first.wait_full();
            start_integers<BLOCK>(products, feed.own_tile(0), warp, feed.first_tile());
            mma_wait_but<1>();
            Feed::release(last);
            promote(dq, part, units);
            pin<64>(dq), hold_order();
            units = slopes(job, job.first + step * BLOCK, tile + step, rows, products, part, quads);
        }
        Feed::release(feed.own);
        start_quads<BLOCK, false>(part, quads, feed.first_tile() + SLAB_BYTES);
        mma_wait();
        Feed::release(feed.first);
        promote(dq, part, units);
    }

    // Packs the scores' gradients, with each row's largest at 448. Returns the units of their product with k.
    INLINE float2 slopes(const Job& job, int column, int tile, const Rows& rows, u32* products, float* slopes,
                         u32* quads) {
        float weights[64];
        feed.second.wait_full();
        start_scores<e4m3, BLOCK, 64>(slopes, feed.own_tile(1), warp, feed.second_tile());
        const float4 scales = feed.step_scales();
        const float exponent = exponent_of(rows.exponent, scales.x), unit = rows.dy_scale * scales.z;
        mma_wait_but<1>();
        take_integers<BLOCK>(weights, products, job, warp, column);
        UNROLL for (int i = 0; i < 64; i++) weights[i] = fast_exp2(fmaf(weights[i], exponent, -rows.lse[i / 2 % 2]));
        // The floors keep the other pass's factors finite where every weight is next to zero.
        const float heaviest = __uint_as_float(max(positive_max(weights, 0), positive_max(weights, 1)));
        const u32 weight = warp_max(__float_as_uint(fmaxf(heaviest, 0x1p-40f) * rows.dy_scale));
        pin<64>(weights);
        hold_order();  // The assembler would wait before it took the powers.
        mma_wait();
        pin<64>(slopes);
        Feed::release(feed.second);
        UNROLL for (int i = 0; i < 64; i++) slopes[i] = weights[i] * fmaf(slopes[i], unit, -rows.means[i / 2 % 2]);
        float tops[4] = {};
        UNROLL for (int i = 0; i < 64; i++) tops[i % 4] = fmaxf(tops[i % 4], fabsf(slopes[i]));
        UNROLL for (int r = 0; r < 2; r++) tops[r] = row_max(fmaxf(tops[2 * r], tops[2 * r + 1]));
        const float floor = 0x1p-40f * (unit + fabsf(rows.means[0]) + fabsf(rows.means[1]));
        const u32 steepest = warp_max(__float_as_uint(fmaxf(fmaxf(tops[0], tops[1]), floor) * rows.q_scale));
        if (const int lane = threadIdx.x % 32; lane < 2)
            atomicMax(feed.x.peaks + 2 * tile + lane, lane ? weight : steepest);
        UNROLL for (int r = 0; r < 2; r++) tops[r] = fmaxf(tops[r] * (1.f / 448), 0x1p-126f);
        pack_quads<BLOCK>(quads, slopes, {fast_reciprocal(tops[0]), fast_reciprocal(tops[1])});
        return {tops[0] * scales.y, tops[1] * scales.y};
    }
};

// A job owns k and v by tokens. It streams both slabs of q and of dy, and takes a step in two halves of 64 queries.
// Every few steps its sums move out of the tensor cores' 14 bits, into BF16 totals in shared memory.
template <class T> struct Attention8Keys {
    using Arguments = AttentionArguments;
    using Feed = AttentionFeed<128, 128, 64, BLOCK, 1, 2, 2, true, 4 * SLAB_BYTES, true>;
    static constexpr u32 SHARED_BYTES = Feed::BYTES;
    static constexpr int LEAST_RUN = 8, MOST_RUNS = 64;

    static INLINE void run(const Arguments& x) { Feed{x, dynamic_shared()}.template run<Attention8Keys>(); }

    Feed& feed;
    int warp;

    // What takes a product to a power of 2, a weight to its scale, and dy . v and its mean to the gradients' scale.
    struct Factors { float exponent, weight, product, mean; };

    INLINE void init() const {}
    INLINE void finish() const {}

    INLINE Scale scale_of(const Job& job, int which) const {
        const int tile = feed.x.own[0].tile(feed.own_head(job), job.other_start + job.row);
        return scale_for(job.steps > 0 ? __uint_as_float(feed.x.peaks[2 * tile + which]) : 0);
    }

    INLINE void work(const Job& job) {
        float sums[128] = {};  // dk, and dv.
        const Scale slope = scale_of(job, 0), weight = scale_of(job, 1);
        if (job.steps > 0) reduce(job, sums, slope.inverse, weight.inverse);
        const Job whole = feed.current();
        const float unit = slope.value * feed.x.scale;
        feed.x.out[0].template write<T, BLOCK>(whole, warp, sums, {unit, unit});
        feed.x.out[1].template write<T, BLOCK>(whole, warp, sums + 64, {weight.value, weight.value});
    }

    INLINE void reduce(const Job& job, float* sums, float per_slope, float per_weight) {
        const float exponent = feed.own_scales(job, 0).x * feed.x.exponent, v_scale = feed.own_scales(job, 1).x;
        const int steps = feed.steps(job), run = max(LEAST_RUN, ceil_div(steps, MOST_RUNS));
        typename Feed::Place place{job.first};
        feed.own.wait_full();
        ROLLED for (int step = 0, due = run; step < steps; step++, place.advance(feed.x.members)) {
            if (step == due) put_aside(sums, step > run), due += run;
            feed.first.wait_full();
            feed.second.wait_full();
            const float4 scales = feed.step_scales();
            const float mean = fminf(scales.y * per_slope, 0x1p126f);
            const float product = scales.z * v_scale * mean;
            const Factors factors = {exponent_of(exponent, scales.x), scales.w * per_weight, product, mean};
            u32 quads[2][16];
            UNROLL for (int half = 0; half < 2; half++) add(job, place.row, 64 * half, factors, sums, quads[half]);
            mma_wait_but<1>();
            Feed::release(feed.second);
            mma_wait();
            pin<128>(sums);
            Feed::release(feed.first);
        }
        Feed::release(feed.own);
        if (steps > run) take_back(sums);
    }

    // Starts the sums for 64 queries from `first` on, which read `quads` until they end.
    INLINE void add(const Job& job, int row, int first, const Factors& factors, float* sums, u32* quads) {
        float weights[32], slopes[32];
        u32 products[32];
        start_integers<64>(products, feed.own_tile(0), warp, feed.first_tile() + first * 128);
        start_scores<e4m3, 64, 64>(slopes, feed.own_tile(1), warp, feed.second_tile() + first * 128);
        mma_wait_but<1>();
        take_integers<64>(weights, products, job, warp, row + first);
        with_columns<64>(feed.kept() + 4 * first, [&](int i, float lse) {
            weights[i] = fast_exp2(fmaf(weights[i], factors.exponent, -lse));
        });
        pack_quads<64>(quads, weights, {factors.weight, factors.weight});
        start_quads<64, true>(sums + 64, quads, feed.second_tile() + SLAB_BYTES + first);
        pin<32>(weights);
        hold_order();
        mma_wait_but<1>();
        pin<32>(slopes);
        with_columns<64>(feed.kept() + 4 * (BLOCK + first), [&](int i, float mean) {
            slopes[i] = weights[i] * fmaf(slopes[i], factors.product, -mean * factors.mean);
        });
        pack_quads<64>(quads + 8, slopes);
        start_quads<64, true>(sums, quads + 8, feed.first_tile() + SLAB_BYTES + first);
    }

    INLINE u32 totals(int vector) const { return feed.shared + Feed::SPARE_AT + 16 * (256 * vector + threadIdx.x); }

    INLINE void put_aside(float* sums, bool adding) const {
        UNROLL for (int i = 0; i < 16; i++) {
            const uint4 old = adding ? load_shared<uint4>(totals(i)) : uint4{};
            const float* v = sums + 8 * i;
            const auto sum = [=](u32 pair, int j) { return add_pairs(pair, pack<bf16>(v[j], v[j + 1])); };
            store_shared(totals(i), uint4{sum(old.x, 0), sum(old.y, 2), sum(old.z, 4), sum(old.w, 6)});
        }
        UNROLL for (int i = 0; i < 128; i++) sums[i] = 0;
    }

    INLINE void take_back(float* sums) const {
        UNROLL for (int i = 0; i < 16; i++) {
            const uint4 old = load_shared<uint4>(totals(i));
            const u32 pairs[4] = {old.x, old.y, old.z, old.w};
            UNROLL for (int j = 0; j < 8; j++) sums[8 * i + j] += pick(unpack<bf16>(pairs[j / 2]), j % 2);
        }
    }
};
