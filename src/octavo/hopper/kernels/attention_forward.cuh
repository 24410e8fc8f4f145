// Attention's forward pass. A job owns queries; attention_feed.cuh has the warps' roles and the memory's layout.
//
// A warpgroup starts one step's scores together with the last step's sum over values, and takes the softmax while that
// sum runs.
#pragma once
#include "attention_feed.cuh"

// Has the two warpgroups start their MMAs in turn, so that one's softmax meets the other's MMAs.
struct Turns {
    static constexpr u32 BYTES = 16;
    u32 barriers;
    int warp;
    u32 parity = warp < 4;  // The first warpgroup's first wait passes.

    INLINE void init() const { barrier_init(barriers, 4), barrier_init(barriers + 8, 4); }
    INLINE void wait() { barrier_wait(barriers + warp / 4 * 8, parity), parity ^= 1; }

    INLINE void pass() const {
        if (elected()) barrier_arrive(barriers + 8 - warp / 4 * 8);
        __syncwarp();
    }
};

template <class T, int D, int DV, int STEP, int OWN_SLOTS, int FIRST_SLOTS, int SECOND_SLOTS, bool TURNS, bool COPIES>
struct AttentionForward {
    using Arguments = AttentionArguments;
    using Feed = AttentionFeed<D, DV, 0, STEP, OWN_SLOTS, FIRST_SLOTS, SECOND_SLOTS, false, 0>;
    static constexpr u32 SHARED_BYTES = Feed::BYTES + Turns::BYTES;
    static constexpr bool HOLDS = D <= 128;  // Whether registers hold the queries.

    static INLINE void run(const Arguments& x) { Feed{x, dynamic_shared()}.template run<AttentionForward>(); }

    Feed& feed;
    int warp;
    Turns turns = {feed.shared + Feed::BYTES, warp};

    // One row's softmax so far: about its largest exponent, and the thread's share of the powers relative to that.
    struct Running { float top, sum, shrink; };

    INLINE void init() const { turns.init(); }
    INLINE void finish() const {}

    INLINE void work(const Job& job) {
        float out[DV / 2] = {};
        Running rows[2] = {{-infinity(), 0, 0}, {-infinity(), 0, 0}};
        if (job.steps > 0) attend(job, out, rows);
        const Job whole = feed.current();
        const float2 factors = {close(whole, rows[0], 0), close(whole, rows[1], 1)};
        feed.x.out[0].template write<T, DV, COPIES>(whole, warp, out, factors, feed.x.copy);
    }

    INLINE void attend(const Job& job, float* out, Running* rows) {
        float scores[STEP / 2];
        u32 weights[STEP / 4];
        u32 queries[D / 4];
        const auto start_products = [&] {
            start_scores<T, STEP, D, HOLDS * D>(scores, feed.own_tile(0), warp, feed.first_tile(), queries);
        };
        feed.own.wait_full();
        if constexpr (HOLDS) hold_rows<D>(queries, feed.own_tile(0), warp);
        feed.first.wait_full();
        start_products();
        if constexpr (HOLDS) Feed::release(feed.own);
        mma_wait();
        soften(job, job.first, scores, rows);
        pack_scores<T, STEP>(weights, scores);
        ROLLED for (int step = 1; step < job.steps; step++) {
            feed.first.wait_full();
            if constexpr (TURNS) turns.wait();
            start_products();
            start_values(out, weights, rows);
            if constexpr (TURNS) turns.pass();
            mma_wait_but<1>();
            soften(job, job.first + step * STEP, scores, rows);
            hold_order();  // The assembler would wait for the sum first.
            finish_values(out);
            pack_scores<T, STEP>(weights, scores);
        }
        if constexpr (!HOLDS) Feed::release(feed.own);
        start_values(out, weights, rows);
        finish_values(out);
    }

    INLINE void start_values(float* out, u32* weights, const Running* rows) const {
        if (__any_sync(ALL_LANES, rows[0].shrink != 1 || rows[1].shrink != 1))
            UNROLL for (int i = 0; i < DV / 2; i++) out[i] *= rows[i / 2 % 2].shrink;
        feed.second.wait_full();
        start_sums<T, STEP, DV>(out, weights, feed.second_tile());
    }

    INLINE void finish_values(float* out) const {
        mma_wait();
        pin<DV / 2>(out);
        Feed::release(feed.second);
    }

    // Turns products that have just arrived into powers.
    INLINE void soften(const Job& job, int column, float* scores, Running* rows) const {
        pin<STEP / 2>(scores);
        Feed::release(feed.first);
        shape_scores<STEP>(scores, job, warp, column, feed.x.squeeze);
        UNROLL for (int r = 0; r < 2; r++) {
            const auto score = [=](int i) -> float& { return scores[i / 2 * 4 + 2 * r + i % 2]; };
            float tops[2] = {score(0), score(1)}, sums[2];
            UNROLL for (int i = 2; i < STEP / 4; i++) tops[i % 2] = fmaxf(tops[i % 2], score(i));
            float top = fmaxf(tops[0], tops[1]);
            UNROLL for (int bit = 1; bit < 4; bit *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, bit));
            // Powers of up to 16 do no harm, and letting them pass spares most steps from shrinking their sums.
            top *= feed.x.exponent;
            const float base = raise(rows[r], top > rows[r].top + 4 ? top : -infinity());
            UNROLL for (int i = 0; i < STEP / 4; i++) {
                score(i) = fast_exp2(fmaf(score(i), feed.x.exponent, -base));
                sums[i % 2] = i < 2 ? score(i) : sums[i % 2] + score(i);
            }
            rows[r].sum = fmaf(rows[r].sum, rows[r].shrink, sums[0] + sums[1]);
        }
        pin<STEP / 2>(scores);
    }

    // Takes in an exponent, and returns what to subtract from each. What was summed before must `shrink`.
    static INLINE float raise(Running& row, float exponent) {
        const float top = fmaxf(row.top, exponent), base = top == -infinity() ? 0 : top;
        row.shrink = fast_exp2(row.top - base), row.top = top;
        return base;
    }

    // Adds the sink, writes the log-sum-exp, and returns the factor of the row's output.
    INLINE float close(const Job& job, Running& row, int r) const {
        const Arguments& x = feed.x;
        UNROLL for (int bit = 1; bit < 4; bit *= 2) row.sum += __shfl_xor_sync(ALL_LANES, row.sum, bit);
        const float sink = x.sinks.data ? x.sinks.get(0, job.head) * LOG2_E : -infinity(), base = raise(row, sink);
        const float total = fmaf(row.sum, row.shrink, fast_exp2(sink - base));
        const i64 at = job.head * x.kept_stride + (job.kept + job.row + thread_row(warp) + 8 * r);
        if (threadIdx.x % 4 == 0) x.lse[at] = total == 0 ? infinity() : base + fast_log2(total);
        return total == 0 ? 0 : row.shrink * fast_reciprocal(total);
    }
};
