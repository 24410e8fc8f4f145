// A stable counting sort of the slots (token, choice) by expert, in two kernels that give each CTA one chunk of slots.
// A slot whose id is no expert's goes to the tail.
#pragma once
#include "groups.cuh"

struct SortArguments {
    Groups groups;  // Its rows are the slots.
    Integers ids;
    Floats weights;
    int* counts;  // [chunks, experts + 1]
    int *row_of_slot /* -1 in the tail */, *slot_of_row, *token_of_row;
    float* weight_of_row;
    int top_k, chunk_slots, chunks;

    INLINE int group_of(int slot) const {
        const i64 id = ids.get(slot / top_k, slot % top_k);
        return id >= 0 && id < groups.count ? int(id) : groups.count;
    }
};

struct CountSlots {
    using Arguments = SortArguments;

    static INLINE void run(const Arguments& x) {
        __shared__ int counts[MAX_GROUPS + 1];
        const int bins = x.groups.count + 1, first = blockIdx.x * x.chunk_slots;
        for (int g = threadIdx.x; g < bins; g += PLAN_THREADS) counts[g] = 0;
        follow_previous_kernel();
        __syncthreads();
        for (int i = threadIdx.x; i < min(x.chunk_slots, x.groups.rows - first); i += PLAN_THREADS)
            atomicAdd(counts + x.group_of(first + i), 1);
        __syncthreads();
        for (int g = threadIdx.x; g < bins; g += PLAN_THREADS) x.counts[blockIdx.x * bins + g] = counts[g];
    }
};

// One CTA more than there are chunks: the last writes the groups' table.
struct PlaceSlots {
    using Arguments = SortArguments;

    static INLINE void run(const Arguments& x) {
        __shared__ int totals[MAX_GROUPS + 2], taken[MAX_GROUPS + 2];
        const int bins = x.groups.count + 1, chunk = blockIdx.x, lane = threadIdx.x % 32;
        for (int g = threadIdx.x; g < bins; g += PLAN_THREADS) totals[g] = taken[g] = 0;
        follow_previous_kernel();
        __syncthreads();
        const int sharers = max(PLAN_THREADS / bins, 1);
        for (int i = threadIdx.x; i < sharers * bins; i += PLAN_THREADS) {
            int total = 0, earlier = 0;
            _Pragma("unroll 8") for (int other = i / bins; other < x.chunks; other += sharers) {
                const int count = x.counts[other * bins + i % bins];
                total += count;
                earlier += other < chunk ? count : 0;
            }
            atomicAdd(totals + i % bins, total);
            atomicAdd(taken + i % bins, earlier);
        }
        if (chunk == x.chunks) {
            if (threadIdx.x == 0) *x.groups.guard() = 1;
            return write_table(x.groups, totals, taken);
        }
        prefix_sums(totals, x.groups.count, x.groups.rows);

        const int first = chunk * x.chunk_slots, size = min(x.chunk_slots, x.groups.rows - first);
        for (int start = 0; start < size; start += PLAN_THREADS) {
            const int slot = first + start + threadIdx.x;
            const int g = slot - first < size ? x.group_of(slot) : -1;
            const u32 peers = __match_any_sync(ALL_LANES, g);
            const int rank = __popc(peers & ((1u << lane) - 1));
            const float weight = g >= 0 ? x.weights.get(slot / x.top_k, slot % x.top_k) : 0;
            int row = 0;
            // Warps take turns, which keeps the order of slots within a group.
            for (int turn = 0; turn < ceil_div(min(size - start, PLAN_THREADS), 32); turn++) {
                if (turn == threadIdx.x / 32) {
                    if (g >= 0) row = totals[g] + taken[g] + rank;
                    __syncwarp();
                    if (g >= 0 && rank == 0) taken[g] += __popc(peers);
                }
                __syncthreads();
            }
            if (g < 0) continue;
            x.row_of_slot[slot] = g < x.groups.count ? row : -1;
            x.slot_of_row[row] = slot;
            x.token_of_row[row] = slot / x.top_k;
            x.weight_of_row[row] = weight;
        }
    }
};
