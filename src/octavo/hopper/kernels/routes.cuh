// Lays out the rows that a rank sends to the ranks of its tokens' experts, in three kernels.
//
// A token goes to a rank once. A rank's first rows go early, while they fit its room and a limit on their slots. The
// late ones follow all the rooms, in the order of their chunk, their rank and their token.
#pragma once
#include "groups.cuh"

constexpr int MAX_LATE_CHUNKS = 7;

struct RouteArguments {
    Integers ids;
    int* clamped;  // [tokens, top_k], the ids from -1 to ranks * share.
    int* visits;   // [ranks, tokens], the slots at each rank. They become the row's number among the rank's, or -1.
    int* before;   // [ranks, late], how many of a rank's rows come before each late chunk.
    i64* sizes;    // [ranks, 1 + late, 2], the rows and slots that go early, and those of each late chunk.
    i64 *places /* [tokens, ranks] */, *lines;
    i64 tokens, rows;
    int top_k, ranks, share, room, most_slots, late, chunk_tokens;

    // The first two chunks' tokens share a late chunk, since most of the first's go early.
    INLINE int chunk_of(int token) const { return max(token / chunk_tokens, 1) - 1; }
    // The early rows are chunk -1.
    INLINE i64* sizes_of(int rank, int chunk) const { return sizes + 2 * (rank * (1 + late) + 1 + chunk); }
};

// A thread for each token.
struct CountVisits {
    using Arguments = RouteArguments;

    static INLINE void run(const Arguments& x) {
        const i64 token = i64(blockIdx.x) * blockDim.x + threadIdx.x, experts = i64(x.ranks) * x.share;
        follow_previous_kernel();
        for (i64 row = token; row < x.rows; row += i64(gridDim.x) * blockDim.x) x.lines[row] = 0;
        if (token >= x.tokens) return;
        for (int rank = 0; rank < x.ranks; rank++) x.visits[rank * x.tokens + token] = 0;
        for (int choice = 0; choice < x.top_k; choice++) {
            const i64 given = x.ids.get(token, choice);
            const int id = given < 0 ? -1 : int(given < experts ? given : experts);
            x.clamped[token * x.top_k + choice] = id;
            if (id >= 0 && id < experts) x.visits[id / x.share * x.tokens + token]++;
        }
    }
};

// A CTA for each rank.
struct NumberVisits {
    using Arguments = RouteArguments;
    static constexpr int STEP = 4 * PLAN_THREADS, NO_LIMIT = 0x7FFFFFFF;

    static INLINE void run(const Arguments& x) {
        // A mark is the rows and slots before a late chunk's first token. The first is where the early rows end.
        __shared__ int rows[STEP + 1], slots[STEP + 1], marks[MAX_LATE_CHUNKS + 1][2];
        int *const visits = x.visits + blockIdx.x * x.tokens, done[2] = {};
        if (threadIdx.x <= x.late) marks[threadIdx.x][0] = marks[threadIdx.x][1] = NO_LIMIT;
        follow_previous_kernel();
        for (i64 first = 0; first < x.tokens; first += STEP) {
            const int count = x.tokens - first < STEP ? int(x.tokens - first) : STEP;
            for (int i = threadIdx.x; i < count; i += PLAN_THREADS) rows[i] = (slots[i] = visits[first + i]) > 0;
            prefix_sums(rows, count, NO_LIMIT);
            prefix_sums(slots, count, NO_LIMIT);
            const auto fits = [&](int i) { return done[0] + rows[i] <= x.room && done[1] + slots[i] <= x.most_slots; };
            const auto mark = [&](int chunk, int i) {
                marks[chunk][0] = done[0] + rows[i];
                marks[chunk][1] = done[1] + slots[i];
            };
            for (int i = threadIdx.x; i < count; i += PLAN_THREADS) {
                const int token = first + i, chunk = x.chunk_of(token);
                visits[token] = rows[i + 1] > rows[i] ? done[0] + rows[i] : -1;
                if (fits(i) && !fits(i + 1)) mark(0, i);
                if (chunk && token % x.chunk_tokens == 0) mark(chunk, i);
            }
            done[0] += rows[count];
            done[1] += slots[count];
            __syncthreads();
        }
        if (threadIdx.x > x.late) return;
        const int chunk = int(threadIdx.x) - 1;
        const auto start = [&](int c, int i) { return c < 0 ? 0 : min(max(marks[c][i], marks[0][i]), done[i]); };
        if (chunk >= 0) x.before[blockIdx.x * x.late + chunk] = start(chunk, 0);
        UNROLL for (int i = 0; i < 2; i++) x.sizes_of(blockIdx.x, chunk)[i] = start(chunk + 1, i) - start(chunk, i);
    }
};

// A thread for each token.
struct PlaceVisits {
    using Arguments = RouteArguments;

    static INLINE void run(const Arguments& x) {
        const i64 token = i64(blockIdx.x) * blockDim.x + threadIdx.x;
        follow_previous_kernel();
        if (token >= x.tokens) return;
        const int chunk = x.chunk_of(token);
        i64 start = i64(x.ranks) * x.room;
        for (int earlier = 0; earlier < chunk; earlier++)
            for (int rank = 0; rank < x.ranks; rank++) start += *x.sizes_of(rank, earlier);
        for (int rank = 0; rank < x.ranks; rank++) {
            const int nth = x.visits[rank * x.tokens + token], *const before = x.before + rank * x.late;
            const i64 row = nth < 0 ? -1 : nth < before[0] ? i64(rank) * x.room + nth : start + nth - before[chunk];
            x.places[token * x.ranks + rank] = row;
            if (row >= 0) x.lines[row] = token;
            start += *x.sizes_of(rank, chunk);
        }
    }
};
