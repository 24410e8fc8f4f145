// Attention's backward pass. attention_feed.cuh has the warps' roles and the memory's layout.
//
// RESULTS has a bit for each of dq, dk and dv. For dq alone a job owns queries. Otherwise it owns keys, and every
// matrix of scores is transposed. Either way the weights and the scores' gradients go from accumulators straight into
// the next MMAs, and each result is summed in one thread's registers, in a fixed order.
//
// With all three, the scores' gradients also go through shared memory, and each warpgroup multiplies both's by k for
// a 64 x 64 piece of dq, which TMA adds to fp32 sums in no fixed order. That takes five products where two passes
// take seven. A piece is made one step late, so that neither warpgroup waits for the other.
#pragma once
#include "attention_feed.cuh"

// The fp32 sums of dq are [heads, slots * 8, D / 64] pieces. A piece is a warp's 16 x 64 accumulators, as 8 float4s of
// each lane in turn, and it is a box of 32 rows.
constexpr int PIECE_BYTES = 16 * 64 * 4;

template <class T, int D, int DV, int STEP, int OWN_SLOTS, int FIRST_SLOTS, int SECOND_SLOTS, int RESULTS>
struct AttentionBackward {
    using Arguments = AttentionArguments;
    static constexpr bool OWNS_KEYS = RESULTS != 1, SLOPES = RESULTS != 4, VALUES = RESULTS & 4, FUSED = RESULTS == 7;
    // Shared memory's bandwidth limits the fused pass, so its spare registers hold this many columns of v.
    static constexpr int HELD = FUSED && D == 128 ? 64 : 0;
    // Elsewhere, if registers allow, the sum for dv runs while the scores' gradients are worked out.
    static constexpr bool EARLY = VALUES && STEP == 64 && !HELD;
    static constexpr int SLOPE_SLOTS = 3, SLOPE_BYTES = 2 * BLOCK * STEP;
    using Feed = AttentionFeed<D, DV, SLOPES ? DV : 0, STEP, OWN_SLOTS, FIRST_SLOTS, SECOND_SLOTS, OWNS_KEYS,
                               FUSED ? SLOPE_SLOTS * SLOPE_BYTES + 8 * PIECE_BYTES : 0>;
    using Place = typename Feed::Place;
    static constexpr u32 SHARED_BYTES = Feed::BYTES + 16 * SLOPE_SLOTS;
    static_assert(!FUSED || STEP * D == 2 * 64 * 64);

    static INLINE void run(const Arguments& x) { Feed{x, dynamic_shared()}.template run<AttentionBackward>(); }

    Feed& feed;
    int warp;
    Ring<SLOPE_SLOTS> written = {feed.shared + Feed::BYTES}, read = written;
    u32 held[16];

    struct Sums {
        float first[D / 2], second[DV / 2];  // dq or dk, and dv.
        float kept[2][2];                    // Where the job owns queries: their log-sum-exps, and their means.
    };

    INLINE void init() const { written.init(8 * VOICES, 8 * VOICES); }

    INLINE void finish() const {
        if (FUSED && elected()) wait_boxes_written();
    }

    INLINE void work(const Job& job) {
        const Arguments& x = feed.x;
        Sums sums = {};
        if (job.steps > 0) {
            if constexpr (!OWNS_KEYS) {
                const i64 at = job.head * x.kept_stride + (job.kept + job.row + thread_row(warp));
                UNROLL for (int r = 0; r < 2; r++)
                    sums.kept[0][r] = x.lse[at + 8 * r], sums.kept[1][r] = x.means[at + 8 * r];
            }
            reduce(job, sums);
        }
        const Job whole = feed.current();
        if constexpr (SLOPES) x.out[0].template write<T, D>(whole, warp, sums.first, {x.scale, x.scale});
        if constexpr (VALUES) x.out[1].template write<T, DV>(whole, warp, sums.second, {1, 1});
    }

    INLINE void reduce(const Job& job, Sums& sums) {
        Place place{job.first}, last = place;
        feed.own.wait_full();
        hold_rows<HELD>(held, feed.own_tile(1), warp);
        if constexpr (FUSED) step<false>(job, place, last, sums), place.advance(feed.x.members);
        ROLLED for (int left = feed.steps(job) - FUSED; left > 0; left--, last = place, place.advance(feed.x.members))
            step<FUSED>(job, place, last, sums);
        float piece[32];
        if constexpr (FUSED) start_piece(piece), mma_wait();
        Feed::release(feed.own);
        if constexpr (FUSED) send_piece(piece, last);
    }

    // With PIECE, it also makes the piece of dq for the `last` step.
    template <bool PIECE> INLINE void step(const Job& job, Place place, Place last, Sums& sums) {
        float weights[STEP / 2], slopes[STEP / 2], piece[32];
        u32 weight_pairs[STEP / 4], slope_pairs[STEP / 4];
        feed.first.wait_full();
        start_scores<T, STEP, D>(weights, feed.own_tile(0), warp, feed.first_tile());
        feed.second.wait_full();
        if constexpr (SLOPES) start_scores<T, STEP, DV, HELD>(slopes, feed.own_tile(1), warp, feed.second_tile(), held);
        mma_wait_but<SLOPES>();
        pin<STEP / 2>(weights);
        shape_scores<STEP>(weights, job, warp, place.row, feed.x.squeeze);
        with_kept(sums, 0, [&](int i, float lse) { weights[i] = fast_exp2(fmaf(weights[i], feed.x.exponent, -lse)); });
        const auto start_values = [&] {
            pack_scores<T, STEP>(weight_pairs, weights);
            start_sums<T, STEP, DV>(sums.second, weight_pairs, feed.second_tile());
        };
        if constexpr (EARLY) start_values();
        if constexpr (SLOPES) {
            pin<STEP / 2>(weights);
            hold_order();  // The assembler would wait before it took the powers.
            mma_wait_but<EARLY>();
            pin<STEP / 2>(slopes);
            if constexpr (!VALUES) Feed::release(feed.second);
            with_kept(sums, 1, [&](int i, float mean) { slopes[i] = weights[i] * (slopes[i] - mean); });
            if (feed.x.squeeze != 0) uncap(weights, slopes, sums);
            pack_scores<T, STEP>(slope_pairs, slopes);
        }
        if constexpr (FUSED) share(slope_pairs);
        if constexpr (VALUES && !EARLY) start_values();
        if constexpr (PIECE) start_piece(piece);
        if constexpr (SLOPES) start_sums<T, STEP, D>(sums.first, slope_pairs, feed.first_tile());
        if constexpr (VALUES) {
            mma_wait_but<SLOPES>();
            pin<DV / 2>(sums.second);
            Feed::release(feed.second);
        }
        if constexpr (PIECE) send_piece(piece, last);
        else if constexpr (FUSED) fence_for_boxes();
        if constexpr (FUSED) publish(), hold_order();
        if constexpr (SLOPES) mma_wait(), pin<D / 2>(sums.first);
        Feed::release(feed.first);
    }

    // Calls visit(i, value) for each accumulator, with its query's log-sum-exp (0) or mean (1).
    template <class Visit> INLINE void with_kept(const Sums& sums, int which, Visit visit) const {
        if constexpr (OWNS_KEYS) with_columns<STEP>(feed.kept() + 4 * which * STEP, visit);
        else UNROLL for (int i = 0; i < STEP / 2; i++) visit(i, sums.kept[which][i / 2 % 2]);
    }

    // The cap's derivative. No registers are free to keep each tanh, so it is read back from its weight.
    INLINE void uncap(const float* weights, float* slopes, const Sums& sums) const {
        const float inverse = fast_reciprocal(feed.x.exponent);
        with_kept(sums, 0, [&](int i, float lse) {
            const float tanh = (fast_log2(weights[i]) + lse) * inverse;
            slopes[i] *= saturated_fma(-tanh, tanh, 1);
        });
    }

    INLINE u32 slopes_at(u32 slot) const { return feed.shared + Feed::SPARE_AT + slot * SLOPE_BYTES; }

    // Writes the warp's rows of a tile of [128 keys, STEP queries].
    INLINE void share(const u32* pairs) {
        const int lane = threadIdx.x % 32;
        const u32 row = slopes_at(written.slot) + (16 * warp + lane % 16) * 128;
        written.wait_empty();
        UNROLL for (int j = 0; j < STEP / 16; j++) {
            const u32 four[4] = {pairs[4 * j], pairs[4 * j + 1], pairs[4 * j + 2], pairs[4 * j + 3]};
            store_matrices(row + j / 4 * BLOCK * 128 + ((j % 4 * 32 + lane / 16 * 16) ^ lane % 8 * 16), four);
        }
    }

    // After a fence, which is slow, and so comes when the next MMAs have started.
    INLINE void publish() {
        warp_arrive(written.full());
        written.advance();
    }

    // The warpgroups divide a step's queries, or else the head's channels.
    INLINE int query_slab() const { return STEP > 64 ? warp / 4 : 0; }
    INLINE int channel_slab() const { return STEP > 64 ? 0 : warp / 4; }

    INLINE void start_piece(float* piece) const {
        const u32 a = by_rows<BLOCK>(slopes_at(read.slot) + query_slab() * BLOCK * 128);
        const u32 b = by_rows<BLOCK>(feed.own_tile(0) + channel_slab() * BLOCK * 128);
        read.wait_full();
        mma_begin();
        UNROLL for (int k = 0; k < BLOCK / 16; k++)
            mma<64, MnMajor<T>, MnMajor<T>>(piece, a + 128 * k, b + 128 * k, k > 0);
        mma_commit();
    }

    INLINE void send_piece(float* piece, Place place) {
        const int lane = threadIdx.x % 32;
        const u32 box = slopes_at(SLOPE_SLOTS) + warp * PIECE_BYTES;
        pin<32>(piece);
        if (elected()) wait_boxes_read<0>();
        Feed::release(read);
        UNROLL for (int i = 0; i < 8; i++) {
            const auto bits = [=](int j) { return __float_as_uint(piece[4 * i + j]); };
            const int row = 4 * i + lane / 8;
            store_shared(box + row * 128 + (lane ^ row) % 8 * 16, uint4{bits(0), bits(1), bits(2), bits(3)});
        }
        fence_for_boxes();
        __syncwarp();
        if (elected()) {
            const Job job = feed.current();
            const int strip = u32(job.kept + place.row) / 16 + 4 * query_slab() + warp % 4;
            add_box(feed.x.query_sums, 0, 32 * (strip * (D / 64) + channel_slab()), job.other_head + place.member, box);
            commit_boxes();
        }
        __syncwarp();
    }
};

// The passes before and after have a CTA for each slot of queries and head.
struct QueryPass {
    JobLayout layout;
    HeadRows rows[2];
    float* means;
    float4* sums;
    int slots, heads, width;

    INLINE Job job() const {
        Job found = layout.locate(blockIdx.x / heads);
        found.head = blockIdx.x % heads;
        return found;
    }

    INLINE i64 first_kept() const { return (i64(blockIdx.x % heads) * slots + blockIdx.x / heads) * BLOCK; }
};

// Each query's mean is its output times that output's gradient. This also clears the sums of dq, if there are any.
template <class T> struct AttentionMeans {
    using Arguments = QueryPass;

    static INLINE void run(const Arguments& x) {
        follow_previous_kernel();
        const Job job = x.job();
        const int lane = threadIdx.x % 8, first = threadIdx.x / 8;
        float totals[4] = {};
        for (int vector = lane; 8 * vector < x.rows[0].size && job.steps > 0; vector += 8) {
            uint4 vectors[4][2] = {};
            UNROLL for (int i = 0; i < 8; i++)
                if (const int row = job.row + first + i / 2 * 32; row >= 0)
                    vectors[i / 2][i % 2] = x.rows[i % 2].at(job, row)[vector];
            UNROLL for (int i = 0; i < 4; i++) {
                const uint4 y = vectors[i][0], dy = vectors[i][1];
                totals[i] += dot(y.x, dy.x) + dot(y.y, dy.y) + dot(y.z, dy.z) + dot(y.w, dy.w);
            }
        }
        UNROLL for (int i = 0; i < 4; i++) {
            UNROLL for (int bit = 1; bit < 8; bit *= 2) totals[i] += __shfl_xor_sync(ALL_LANES, totals[i], bit);
            if (lane == 0) x.means[x.first_kept() + first + 32 * i] = totals[i] * job.factor;
        }
        if (!x.sums || job.row == -BLOCK) return;
        float4* sums = x.sums + x.first_kept() * x.width / 4;
        for (int i = threadIdx.x; i < BLOCK * x.width / 4; i += 256) sums[i] = {};
    }

    static INLINE float dot(u32 left, u32 right) {
        const float2 a = unpack<T>(left), b = unpack<T>(right);
        return fmaf(a.x, b.x, a.y * b.y);
    }
};

// Scales and rounds the sums of dq.
template <class T, int D> struct AttentionQueries {
    struct Arguments : QueryPass { float scale; };

    static INLINE void run(const Arguments& x) {
        follow_previous_kernel();
        const Job job = x.job();
        if (job.row == -BLOCK) return;
        const int warp = threadIdx.x / 32;
        const float4* sums = x.sums + (x.first_kept() + 16 * warp) * D / 4 + threadIdx.x % 32;
        float values[D / 2];
        UNROLL for (int i = 0; i < D / 8; i++) {
            const float4 v = sums[32 * i];
            values[4 * i] = v.x, values[4 * i + 1] = v.y, values[4 * i + 2] = v.z, values[4 * i + 3] = v.w;
        }
        x.rows[0].template write<T, D>(job, warp, values, {x.scale, x.scale});
    }
};

// Adds up the shares of dk and of dv, where several jobs have divided the heads that stream past the same keys.
template <class T> struct AttentionShares {
    struct Arguments {
        HeadRows from[2], to[2];
        int tokens, heads, shares, rows;
    };

    // Sixteen threads have a row of each.
    static INLINE void run(const Arguments& x) {
        follow_previous_kernel();
        const int row = blockIdx.x * 16 + threadIdx.x / 16, token = row / x.heads % x.tokens;
        if (row >= x.rows) return;
        const Job whole{row / x.heads / x.tokens, row % x.heads};
        UNROLL for (int which = 0; which < 2; which++)
            for (int vector = threadIdx.x % 16; 8 * vector < x.to[which].size; vector += 16) {
                float sums[8] = {};
                for (int share = 0; share < x.shares; share++) {
                    const uint4 v = x.from[which].at({whole.batch, whole.head * x.shares + share}, token)[vector];
                    const float2 pairs[4] = {unpack<T>(v.x), unpack<T>(v.y), unpack<T>(v.z), unpack<T>(v.w)};
                    UNROLL for (int i = 0; i < 8; i++) sums[i] += pick(pairs[i / 2], i % 2);
                }
                const auto pair = [&](int i) { return pack<T>(sums[i], sums[i + 1]); };
                x.to[which].at(whole, token)[vector] = {pair(0), pair(2), pair(4), pair(6)};
            }
    }
};
