// What attention's forward and backward kernels share. Both are persistent.
//
//   warps 0-7  math: two warpgroups, each with 64 of a job's rows
//   warp 8     claims jobs, and loads their own tiles and the first stream (k, or q with what is kept for each query)
//   warp 9     loads the second stream (v, or the output's gradient)
//
// Shared memory: own tiles | first stream | second stream | the kernel's own | kept values | jobs | barriers.
// A tile is a slab for each 64 columns, and a slab is rows of 128 swizzled bytes.
#pragma once
#include "attention_jobs.cuh"
#include "attention_rows.cuh"
#include "ring.cuh"

// [B, S, heads, D] for TMA: x is the channel, y the row in a sequence, and z any offset, which picks that sequence.
// CODED operands are the tiles of attention8_tiles.cuh instead: z is the tile, and y the row in its slabs.
struct HeadBoxes {
    TensorMap map;
    const float2* scales;
    int batch_step, token_step, head_step;

    INLINE int tile(int head, u32 place) const { return head * head_step + place / BLOCK; }

    template <int ROWS, int WIDTH, bool CODED>
    INLINE void load(u32 to, int batch, int start, int head, int row, u32 barrier) const {
        const int z = CODED ? tile(head, start + row) : batch * batch_step + start * token_step + head * head_step;
        UNROLL for (int slab = 0; slab < WIDTH / 64; slab++)
            load_box<false>(to + slab * ROWS * 128, map, CODED ? 0 : 64 * slab, CODED ? ROWS * slab : row, z, barrier);
    }
};

struct AttentionArguments {
    HeadBoxes own[2], streams[2];
    TensorMap query_sums;
    HeadRows out[2];
    Floats sinks;
    const Job* jobs;
    int* claimed;
    float* lse;          // To base 2. It is infinite for a row that sees nothing.
    const float* means;  // Of the weights' gradients.
    u32* peaks;
    i64 kept_stride;
    int count, members;  // The jobs, and the heads that each streams.
    u32 shares;          // How many of the jobs' heads stand for each head of their own tiles.
    float scale;         // Of a product.
    float exponent;      // From a product, or from its tanh if it is capped, to a power of 2.
    float squeeze;       // From a product to the argument of that tanh. Zero for no cap.
    HeadBlocks copy;     // Of forward's output.
};

// A place in a job's streams. Keys go up, and queries go down with each step's heads together.
template <int STEP, bool OWNS_KEYS> struct StreamPlace {
    int row, member = 0;

    INLINE void advance(int members) {
        if constexpr (!OWNS_KEYS) row += STEP;
        else if (++member == members) member = 0, row -= STEP;
    }
};

// Calls visit(i, value) for each of N / 2 accumulators, with its column's value among those that `load_kept` put `at`.
template <int N, class Visit> INLINE void with_columns(u32 at, Visit visit) {
    UNROLL for (int first = 0; first < N / 2; first += 8) {
        const float4 v = load_shared<float4>(at + 4 * (2 * first + threadIdx.x % 4 * 4));
        const float columns[4] = {v.x, v.y, v.z, v.w};
        UNROLL for (int i = 0; i < 8; i++) visit(first + i, columns[i / 4 * 2 + i % 2]);
    }
}

// D and DV are the streams' widths in pairs of bytes, and OWN_DV that of the second own tile, if there is one.
template <int D, int DV, int OWN_DV, int STEP, int OWN_SLOTS, int FIRST_SLOTS, int SECOND_SLOTS, bool OWNS_KEYS,
          int SPARE_BYTES, bool CODED = false>
struct AttentionFeed {
    using Place = StreamPlace<STEP, OWNS_KEYS>;
    static constexpr int MATH_WARPS = 8, OWN_D = CODED ? 64 : D;
    static constexpr u32 OWN_BYTES = 2 * BLOCK * (OWN_D + OWN_DV);
    static constexpr u32 FIRST_BYTES = 2 * STEP * D, SECOND_BYTES = 2 * STEP * DV;
    static constexpr u32 SCALES_AT = OWNS_KEYS ? 8 * STEP : 0, KEPT_BYTES = SCALES_AT + (CODED ? 16 : 0);
    static constexpr u32 FIRST_AT = OWN_SLOTS * OWN_BYTES, SECOND_AT = FIRST_AT + FIRST_SLOTS * FIRST_BYTES;
    static constexpr u32 SPARE_AT = SECOND_AT + SECOND_SLOTS * SECOND_BYTES, KEPT_AT = SPARE_AT + SPARE_BYTES;
    static constexpr u32 JOBS_AT = KEPT_AT + FIRST_SLOTS * KEPT_BYTES, BARRIERS_AT = JOBS_AT + 2 * sizeof(Job);
    static constexpr u32 BYTES = BARRIERS_AT + 16 * (2 + OWN_SLOTS + FIRST_SLOTS + SECOND_SLOTS);

    const AttentionArguments& x;
    u32 shared;
    Ring<2> queue = {shared + BARRIERS_AT};
    Ring<OWN_SLOTS> own = {queue.barriers + queue.BYTES};
    Ring<FIRST_SLOTS> first = {own.barriers + own.BYTES};
    Ring<SECOND_SLOTS> second = {first.barriers + first.BYTES};

    INLINE u32 own_tile(int which) const { return shared + own.slot * OWN_BYTES + which * 2 * BLOCK * OWN_D; }
    INLINE u32 first_tile() const { return shared + FIRST_AT + first.slot * FIRST_BYTES; }
    INLINE u32 second_tile() const { return shared + SECOND_AT + second.slot * SECOND_BYTES; }
    INLINE u32 kept() const { return shared + KEPT_AT + first.slot * KEPT_BYTES; }
    INLINE int steps(const Job& job) const { return OWNS_KEYS ? job.steps * x.members : job.steps; }
    INLINE int own_head(const Job& job) const { return OWNS_KEYS ? job.head / x.shares : job.head; }
    static INLINE int own_start(const Job& job) { return !CODED ? job.start : OWNS_KEYS ? job.other_start : job.kept; }
    static INLINE int other_start(const Job& job) { return CODED && OWNS_KEYS ? job.kept : job.other_start; }

    // Of both slabs: of an own tile, and of the step's tile in each stream.
    INLINE float2 own_scales(const Job& job, int which) const {
        return x.own[which].scales[x.own[0].tile(own_head(job), own_start(job) + job.row)];
    }

    INLINE float4 step_scales() const { return load_shared<float4>(kept() + SCALES_AT); }

    // Runs a kernel. `Math` is built from this and the warp's index, and has `init`, `work(job)` and `finish`.
    template <class Math> INLINE void run() {
        const int warp = __shfl_sync(ALL_LANES, int(threadIdx.x / 32), 0);
        if (threadIdx.x == 0) {
            queue.init(VOICES, (MATH_WARPS + 1) * VOICES);
            own.init(1, MATH_WARPS * VOICES);
            first.init(KEPT_BYTES ? 33 : 1, MATH_WARPS * VOICES);
            second.init(1, MATH_WARPS * VOICES);
            Math{*this, 0}.init();
            publish_barriers();
        } else if (threadIdx.x == 32) {
            prefetch_map(x.own[0].map), prefetch_map(x.streams[0].map), prefetch_map(x.streams[1].map);
        }
        __syncthreads();
        follow_previous_kernel();
        if (warp >= MATH_WARPS) {
            give_registers<24>();
            if (warp == 8) lead();
            else if (warp == 9) follow();
        } else {
            take_registers<240>();
            Math math{*this, warp};
            for (Job job; next(job); release(queue)) math.work(job);
            math.finish();
        }
    }

    // By a whole warp, which has finished with the slot.
    template <int SLOTS> static INLINE void release(Ring<SLOTS>& ring) {
        warp_arrive(ring.empty());
        ring.advance();
    }

    // It stays in the queue until it is done, so that registers need not hold it.
    INLINE Job current() const {
        const u32 at = shared + JOBS_AT + queue.slot * sizeof(Job);
        const int4 a = load_shared<int4>(at), b = load_shared<int4>(at + 16), c = load_shared<int4>(at + 32);
        return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w, c.x, c.y, c.z, __uint_as_float(c.w)};
    }

    INLINE bool next(Job& job) const {
        queue.wait_full();
        job = current();
        // Broadcasting tells the compiler that the warp agrees, so that it branches on these without diverging.
        const auto agree = [](int& value) { value = __shfl_sync(ALL_LANES, value, 0); };
        agree(job.steps), agree(job.row), agree(job.first), agree(job.low), agree(job.high);
        return job.steps >= 0;
    }

    // A job is claimed only when the last is all on its way, since an early claim would unbalance the SMs.
    INLINE void lead() {
        const int lane = threadIdx.x % 32;
        for (int index = blockIdx.x;; index = __shfl_sync(ALL_LANES, lane ? 0 : atomicAdd(x.claimed, 1), 0)) {
            uint4 words = {~0u, ~0u, ~0u, ~0u};
            if (lane < 3 && index < x.count) words = reinterpret_cast<const uint4*>(x.jobs + index)[lane];
            queue.wait_empty();
            if (lane < 3) store_shared(shared + JOBS_AT + queue.slot * sizeof(Job) + 16 * lane, words);
            __syncwarp();
            if (VOICES > 1 || elected()) barrier_arrive(queue.full());
            Job job;
            if (!next(job)) break;
            queue.advance();
            Place place{job.first};
            ROLLED for (int step = 0; step < steps(job); step++, place.advance(x.members)) {
                first.wait_empty();
                load<D>(x.streams[0], first_tile(), job, place, first.full());
                if constexpr (KEPT_BYTES > 0) load_kept(job, place);
                first.advance();
                // The last job holds its own tiles longer than its streams.
                if (step == 0) load_own(job);
            }
        }
        if constexpr (KEPT_BYTES > 0) wait_for_words();
    }

    INLINE void follow() {
        for (Job job; next(job); release(queue)) {
            Place place{job.first};
            ROLLED for (int step = 0; step < steps(job); step++, place.advance(x.members), second.advance()) {
                second.wait_empty();
                load<DV>(x.streams[1], second_tile(), job, place, second.full());
            }
        }
    }

    template <int WIDTH>
    static INLINE void load(const HeadBoxes& from, u32 to, const Job& job, Place place, u32 barrier) {
        __syncwarp();
        if (elected()) {
            barrier_expect(barrier, 2 * STEP * WIDTH);
            const int head = job.other_head + place.member;
            from.load<STEP, WIDTH, CODED>(to, job.batch, other_start(job), head, place.row, barrier);
        }
        __syncwarp();
    }

    INLINE void load_own(const Job& job) {
        own.wait_empty();
        __syncwarp();
        if (elected()) {
            barrier_expect(own.full(), OWN_BYTES);
            const int start = own_start(job), head = own_head(job);
            x.own[0].template load<BLOCK, OWN_D, CODED>(own_tile(0), job.batch, start, head, job.row, own.full());
            x.own[1].template load<BLOCK, OWN_DV, CODED>(own_tile(1), job.batch, start, head, job.row, own.full());
        }
        __syncwarp();
        own.advance();
    }

    // The step's log-sum-exps, and then its means. Of each 16, the four that a math thread needs lie together.
    INLINE void load_kept(const Job& job, Place place) const {
        const int lane = threadIdx.x % 32;
        const i64 from = (job.other_head + place.member) * x.kept_stride + (job.kept + place.row + lane);
        const u32 to = kept() + 4 * (lane / 16 * 16 + lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2);
        UNROLL for (int i = 0; i < int(SCALES_AT) / 8; i += 32) {
            copy_word(to + 4 * i, x.lse + from + i);
            copy_word(to + 4 * (STEP + i), x.means + from + i);
        }
        if (CODED && lane < 4) {
            const int tile = x.streams[0].tile(job.other_head + place.member, other_start(job) + place.row);
            copy_word(kept() + SCALES_AT + 4 * lane, &x.streams[lane / 2].scales[tile].x + lane % 2);
        }
        arrive_after_words(first.full());
    }
};
