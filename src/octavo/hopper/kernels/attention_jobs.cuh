// Cuts attention into jobs. A job owns a tile of 128 rows of one head and sequence, and streams the other side past it:
// keys past queries, or queries past keys.
//
// Tiles and steps are counted back from a sequence's last row, so only its first are ragged. Their rows before the
// sequence are negative, which TMA reads as zero. So no other sequence's values, which may be NaN, are ever loaded.
//
// Each tile has a slot. Whatever is kept for each query, such as its log-sum-exp, lies in [heads, slots, 128].
#pragma once
#include "ptx.cuh"

struct Job {
    int batch, head, start, row;          // `start` is the sequence's first token, from which `row` counts.
    int other_head, other_start, first;   // The same for the first step.
    int steps;                            // For each head that is streamed. Negative when no job is left.
    int low, high;                        // Row r meets the other side's rows from r + low to r + high.
    int kept;                             // Added to a query's row, its place in the slots.
    float factor;                         // Of all results: 1, or NaN if the bounds were bad.
};

// A sequence's tokens on one side, and its first slot.
struct TokenRun { int start, length, slot; };

// The queries or the keys. Each row of the batch has `size` tokens and `slots` slots.
struct TokenAxis {
    const int* bounds;
    const int* lengths;
    int size, slots;

    INLINE int edge(int index, int sequences) const {
        return index > sequences ? size : min(max(bounds[index], 0), size);
    }

    // This leaves room for a ragged tile in each sequence, with no sum over those before it.
    INLINE TokenRun packed(int index, int sequences) const {
        const int start = edge(index, sequences);
        return {start, max(edge(index + 1, sequences) - start, 0), start / BLOCK + index};
    }

    INLINE TokenRun unpadded(int batch) const { return {0, lengths ? min(max(lengths[batch], 0), size) : size, 0}; }
};

struct JobLayout {
    TokenAxis own, other;
    const u8* sound;
    int sequences;      // If packed.
    int before, after;  // How far a row reaches from its own place.
    int step, owns_keys, from_first;
    int in_slots;       // Whether the operands lie in slots. A job's `other_start` is then like `kept`, for a key.

    INLINE Job locate(int slot) const {
        int length;
        return locate(slot, length);
    }

    // Padding, and the tokens past the last bound, are sequences that meet nothing.
    INLINE Job locate(int slot, int& length) const {
        const int batch = slot / own.slots, index = slot % own.slots;
        TokenRun mine, theirs;
        if (own.bounds) {
            int found = 0;
            for (int last = sequences; found < last;) {
                const int middle = (found + last + 1) / 2;
                if (own.edge(middle, sequences) / BLOCK + middle <= index) found = middle;
                else last = middle - 1;
            }
            mine = own.packed(found, sequences), theirs = other.packed(found, sequences);
            if (found == sequences) theirs.length = 0;
        } else {
            mine = own.unpadded(batch), theirs = other.unpadded(batch);
            const int tiles = ceil_div(mine.length, BLOCK);
            if (index >= tiles) mine = {mine.length, own.size - mine.length, tiles}, theirs.length = 0;
        }
        const int remaining = ceil_div(mine.length, BLOCK) - (index - mine.slot);
        const int row = remaining > 0 ? mine.length - remaining * BLOCK : -BLOCK;
        const int shift = from_first ? 0 : theirs.length - mine.length;
        Job job{batch, 0, mine.start, row, 0, theirs.start, 0, 0, shift - before, shift + after, slot * BLOCK - row, 1};
        const int others = (batch * other.slots + theirs.slot) * BLOCK + (-theirs.length & BLOCK - 1);
        if (in_slots) job.other_start = owns_keys ? job.kept : others;
        if (owns_keys) job.kept = others;
        length = mine.length;
        if (sound && !*sound) job.factor = __uint_as_float(0x7FC00000);
        const int lowest = max(max(row, 0) + job.low, 0), highest = min(row + BLOCK - 1 + job.high, theirs.length - 1);
        if (row > -BLOCK && lowest <= highest) {
            const int farthest = ceil_div(theirs.length - lowest, step);
            const int nearest = ceil_div(theirs.length - highest, step);
            // Under a causal mask, a sequence's jobs then all start at the same end, and share what they load in L2.
            job.first = theirs.length - (owns_keys ? nearest : farthest) * step;
            job.steps = farthest - nearest + 1;
        }
        return job;
    }
};

// Lists the jobs. Those that stream the same rows are neighbours, for the sake of L2, with the long ones first.
// The last `sorted` go by length, so that all SMs end together. Only its two leading bits count: in exact order they
// would lose their neighbours, and stream from DRAM.
struct AttentionPlan {
    static constexpr int THREADS = 512;

    struct Arguments {
        JobLayout layout;
        Job* jobs;
        int* claimed;
        int count, slots, group, sorted, ctas;
    };

    static INLINE void run(const Arguments& x) {
        alignas(16) __shared__ int lengths[THREADS];
        // Fixed lengths are worked out while the previous kernel drains.
        const JobLayout& layout = x.layout;
        if (layout.own.bounds || layout.own.lengths || layout.other.lengths || layout.sound) follow_previous_kernel();
        const int thread = threadIdx.x, members = x.layout.owns_keys ? 1 : x.group;
        int index = x.count - 1 - int(blockIdx.x) * THREADS - thread;
        Job job{};
        if (index >= 0) {
            const int slot = index / members % x.slots, kv_head = index / members / x.slots;
            job = x.layout.locate(x.layout.owns_keys ? slot : x.slots - 1 - slot);
            job.head = kv_head * members + index % members;
            job.other_head = x.layout.owns_keys ? kv_head * x.group : kv_head;
        }
        const int sorted = blockIdx.x ? 0 : min(min(x.sorted, x.count), THREADS);
        const int length = job.steps ? 1 + (__float_as_uint(job.steps - 1) >> 22) : 0;
        const int rank = lengths[thread] = thread < sorted ? length * THREADS + thread : 0x7FFFFFFF;
        __syncthreads();
        if (thread < sorted) {
            index = x.count - 1;
            for (int i = 0; i < sorted; i += 4) {
                const int4 four = *reinterpret_cast<const int4*>(lengths + i);
                index -= (four.x < rank) + (four.y < rank) + (four.z < rank) + (four.w < rank);
            }
        }
        follow_previous_kernel();
        if (index >= 0) x.jobs[index] = job;
        if (blockIdx.x == 0 && thread == 0) *x.claimed = x.ctas;
    }
};
