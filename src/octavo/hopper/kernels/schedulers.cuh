// Schedulers number a GEMM's output tiles. A cluster takes tiles 2i and 2i + 1, which must be equally long in K.
#pragma once
#include "flags.cuh"
#include "groups.cuh"
#include "ring.cuh"

struct Tile {
    enum { SHARES_A = 1, SHARES_B = 2, IDLE = 4 /* a copy of its partner, to make a pair */, TAIL = 8 };
    enum { CHORE = 16 /* no tile, but other work for the same warps: see weights_ahead.cuh */ };
    int a_row, out_row, rows, column, group, first_k, k_blocks, flags;

    // How many zeros lead the first step, so that a sum over unpadded rows ends with its group. They are out of the
    // map's bounds, where rows after the group's last would not be.
    INLINE int zeros() const { return flags >> 8; }

    static INLINE Tile none() { return {-1, -1, -1, -1, -1, -1, -1, -1}; }
    INLINE bool is_none() const { return (a_row & out_row & rows & column & group & first_k & k_blocks & flags) == -1; }

    INLINE Tile from_lane(int lane) const {
        const auto get = [lane](int value) { return __shfl_sync(ALL_LANES, value, lane); };
        return {get(a_row), get(out_row), get(rows), get(column), get(group), get(first_k), get(k_blocks), get(flags)};
    }
};

// Counts the claims on a dense GEMM's tiles, in scratch memory that nothing has cleared, which spares a launch. A
// count lies just above START, where other data is with odds of one in 2^40 at worst: START is NaN in every format.
struct Claims {
    static constexpr u64 START = 0xFFF97FC57F000000;
    u64* word;

    // Before a cluster's first claim. There will be `total` claims, so any other value is a leftover.
    INLINE void start(int total) const {
        if (const u64 seen = atomicAdd(word, u64(0)); seen - START >= total) atomicCAS(word, seen, START);
    }

    INLINE int ask() const { return atomicAdd(word, u64(1)) - START; }

    // Waits for what was asked. The last claim leaves nothing that a later GEMM could take for a count.
    INLINE int take(int count, int total) const {
        if (count == total - 1) *word = 0;
        return count;
    }
};

struct Work {
    Groups groups;
    Claims claims;  // Null with groups, which have a counter, and where there are too few tiles to share out.
    int rows;       // Of the output; under RaggedK, of one section.
    int matrices;   // Dense: in the stack. RaggedK: sections, each starting on a multiple of 128 in A's rows.
    int k_blocks, column_tiles, tile_columns, band;
    int with_tail;  // RaggedM: whether the rows past the last group are written too.
    int step_shift, unpadded;  // RaggedK: a step is 2^step_shift rows; whether first_k counts rows, not blocks.
    short leaves_sms;          // Whether some SMs are to stay free for other streams.
    short ahead;               // How many tiles a cluster takes beyond the one that it works on.

    static constexpr bool FLAGGED = false, CHORES = false;
};

// Chunks of rows that come or leave while the GEMM runs.
struct ChunkedWork : Work {
    static constexpr bool FLAGGED = true;
    static constexpr int MOST = 32;
    u32* flags;    // A flag for each chunk, then a count of its stored tiles. All start at zero.
    u64 patience;  // In nanoseconds.
    int chunks;
    int incoming;      // If so, A is a stack of chunks, and each but the first in order waits for its flag.
    int2 spans[MOST];  // Each chunk's first row of the output, and how many it has.
    int order[MOST];

    // An even number, so that no cluster has tiles of two chunks.
    INLINE int tiles_of(int chunk) const { return (ceil_div(spans[chunk].y, BLOCK) * column_tiles + 1) & ~1; }

    // One thread, when all of a tile is in global memory. The last of an outgoing chunk raises its flag.
    INLINE void count_stored(const Tile& tile) const {
        if (count_up(flags + chunks + tile.group) == tiles_of(tile.group)) release_flag(flags + tile.group);
    }
};
static_assert(sizeof(Work) == 64 && sizeof(ChunkedWork) == 64 + 24 + 12 * ChunkedWork::MOST);

// Holds a warp until a tile's chunk has come. The scheduler's does the waiting. Each loader's then reads the flag for
// itself, so that its own loads, boxes included, are ordered after the chunk's writes.
template <class W> struct Gate {
    const W& work;
    int passed = -1;

    INLINE void pass(const Tile& tile) {
        if constexpr (W::FLAGGED) {
            if (!work.incoming || tile.group == passed || tile.group == work.order[0]) return;
            await_flag(work.flags + tile.group, work.patience);
            fence_global_boxes();
            passed = tile.group;
        }
    }
};

// Work that the scheduler queues between tiles, and that they may have to wait for. Only weights_ahead.cuh has any.
template <class W, class Loader> struct Chores {
    static constexpr int BYTES = 0;
    const W& work;
    u32 shared;
};

INLINE int round_to_even(int count) { return (count + 1) & ~1; }

INLINE int band_height(int row_tiles, const Work& work) {
    return min(round_to_even(ceil_div(row_tiles, max((row_tiles + work.band / 2) / work.band, 1))), row_tiles);
}

// Walks bands of row tiles a column at a time, so that a wave of CTAs reads little beyond L2. It turns at each edge,
// so that neighbours in the order share an operand.
INLINE int2 walk(int index, int row_tiles, const Work& work) {
    const int usual = band_height(row_tiles, work);
    const int band = index / (usual * work.column_tiles), within = index % (usual * work.column_tiles);
    const int height = min(row_tiles - band * usual, usual), across = within / height, down = within % height;
    return {band * usual + (across % 2 ? height - 1 - down : down),
            (band % 2 ? work.column_tiles - 1 - across : across) * work.tile_columns};
}

// A stack of equal GEMMs.
struct Dense {
    using Work = ::Work;
    const Work& work;
    int row_tiles = ceil_div(work.rows, BLOCK), per_matrix = row_tiles * work.column_tiles;

    INLINE int tiles() const { return round_to_even(per_matrix * work.matrices); }

    INLINE Tile locate(int index) const {
        const bool idle = index == per_matrix * work.matrices;
        index -= idle;
        const auto [m, column] = walk(index % per_matrix, row_tiles, work);
        const int row = m * BLOCK, rows = min(work.rows - row, BLOCK);
        return {row, row, rows, column, index / per_matrix, 0, work.k_blocks, idle ? Tile::IDLE : 0};
    }
};

// Groups of rows, each with its own B. The tail's tiles come last, and reduce over nothing.
struct RaggedM {
    using Work = ::Work;
    const Work& work;
    Span tail = work.groups.spans()[work.groups.count];
    int live = tail.first_block * work.column_tiles, dead = work.with_tail ? tail.blocks * work.column_tiles : 0;

    INLINE int tiles() const { return round_to_even(live) + round_to_even(dead); }

    INLINE Tile locate(int index) const {
        const bool in_tail = index >= round_to_even(live);
        if (in_tail) index -= live % 2;
        const bool idle = index == (in_tail ? live + dead : live);
        index -= idle;
        const int group = work.groups.blocks()[index / work.column_tiles].group;
        const Span span = work.groups.spans()[group];
        const auto [m, column] = walk(index - span.first_block * work.column_tiles, span.blocks, work);
        const int row = span.first_row + m * BLOCK, rows = min(span.rows - m * BLOCK, BLOCK);
        return {row, row, rows, column, group, 0, in_tail ? 0 : work.k_blocks,
                (idle ? Tile::IDLE : 0) | (in_tail ? Tile::TAIL : 0)};
    }
};

// One output matrix a group, reduced over the group's row blocks. Long groups go first, so that CTAs finish together.
struct RaggedK {
    using Work = ::Work;
    const Work& work;
    int per_section = ceil_div(work.rows, BLOCK), per_group = per_section * work.matrices * work.column_tiles;

    INLINE int tiles() const { return round_to_even(per_group) * work.groups.count; }

    INLINE Tile locate(int index) const {
        const int group = work.groups.largest_first()[index / round_to_even(per_group)];
        const Span span = work.groups.spans()[group];
        index %= round_to_even(per_group);
        const bool idle = index == per_group;
        const auto [m, column] = walk(index - idle, per_section * work.matrices, work);
        const int row = m % per_section * BLOCK;
        const int steps = (span.rows + (1 << work.step_shift) - 1) >> work.step_shift;
        const int zeros = work.unpadded ? (steps << work.step_shift) - span.rows : 0;
        return {m * BLOCK, m / per_section * work.rows + row, min(work.rows - row, BLOCK), column,
                group, work.unpadded ? span.first_row : span.first_block, steps, zeros << 8 | (idle ? Tile::IDLE : 0)};
    }
};

// One GEMM, a chunk of rows after another.
struct Chunked {
    using Work = ChunkedWork;
    const Work& work;

    INLINE int tiles() const {
        int sum = 0;
        ROLLED for (int chunk = 0; chunk < work.chunks; chunk++) sum += work.tiles_of(chunk);
        return sum;
    }

    INLINE Tile locate(int index) const {
        int step = 0;
        ROLLED for (; index >= work.tiles_of(work.order[step]); step++) index -= work.tiles_of(work.order[step]);
        const int chunk = work.order[step];
        const auto [first_row, rows] = work.spans[chunk];
        const bool idle = index == ceil_div(rows, BLOCK) * work.column_tiles;
        const auto [m, column] = walk(index - idle, ceil_div(rows, BLOCK), work);
        const int row = m * BLOCK;
        return {work.incoming ? row : first_row + row, first_row + row, min(rows - row, BLOCK), column,
                chunk, 0, work.k_blocks, idle ? Tile::IDLE : 0};
    }
};

// Carries tiles from one warp of the cluster's first CTA to all that work on them, in both CTAs.
template <int SLOTS> struct TileQueue {
    static constexpr int BYTES = SLOTS * sizeof(Tile) + Ring<SLOTS>::BYTES;
    u32 tiles;
    Ring<SLOTS> ring = {tiles + SLOTS * u32(sizeof(Tile))};

    INLINE void init(u32 warps_per_cta) const { ring.init(1, 2 * warps_per_cta); }

    // Tiles are claimed, since they differ in cost and other kernels may hold some SMs. A cluster's first ones are its
    // own. Without groups, that is as many as it takes at once, so that a quick start cannot win it a wave more.
    template <class Scheduler> INLINE void feed(const typename Scheduler::Work& work) {
        Scheduler scheduler{work};
        Gate<typename Scheduler::Work> gate{work};
        const int lane = threadIdx.x % 32, clusters = gridDim.x / 2, pairs = scheduler.tiles() / 2;
        const int owned = work.groups.table ? clusters : work.ahead * clusters, claims = pairs - owned + clusters;
        for (int pair = blockIdx.x / 2; pair < pairs;) {
            const bool claiming = lane == 0 && work.claims.word && pair + clusters >= owned;
            // A short tile takes little longer than a claim, so the next is asked for while this one is queued.
            const bool early = claiming && work.ahead > 1 && pair >= owned;
            const int asked = early ? work.claims.ask() : 0;
            __syncwarp();
            Tile tile = scheduler.locate(2 * pair + lane % 2);
            const auto agree = [](int value) { return value == __shfl_xor_sync(ALL_LANES, value, 1); };
            const bool group = agree(tile.group), row = agree(tile.a_row), column = agree(tile.column);
            if (group) tile.flags |= (row ? Tile::SHARES_A : 0) | (column ? Tile::SHARES_B : 0);
            gate.pass(tile);
            if constexpr (Scheduler::Work::CHORES) scheduler.prepare(*this, tile, 2 * pair + lane % 2);
            push(tile);
            if (claiming && pair < owned) work.claims.start(claims);
            __syncwarp();
            wait_for_room(work.ahead);
            if (lane == 0) {
                // One claim follows each pair, so the last claim wraps the groups' counter round to zero.
                if (work.groups.table) pair = owned + atomicInc(work.groups.counter(), claims - 1);
                else if (claiming) pair = owned + work.claims.take(early ? asked : work.claims.ask(), claims);
                else pair += clusters;
            }
            pair = __shfl_sync(ALL_LANES, pair, 0);
        }
        if constexpr (Scheduler::Work::CHORES) scheduler.finish(*this);
        push(Tile::none());
    }

    // Returns when fewer than `most` tiles are yet to be taken.
    INLINE void wait_for_room(int most) const {
        Ring<SLOTS> last = ring;
        UNROLL for (int i = 1; i < SLOTS; i++)
            if (i >= most) last.advance();
        last.wait_empty();
    }

    INLINE void push(const Tile& t) {
        if (const u32 rank = threadIdx.x % 32; rank < 2) {
            const u32 to = in_cta(tiles + ring.slot * sizeof(Tile), rank), barrier = in_cta(ring.full(), rank);
            remote_expect(barrier, sizeof(Tile));
            remote_store(to, {t.a_row, t.out_row, t.rows, t.column}, barrier);
            remote_store(to + 16, {t.group, t.first_k, t.k_blocks, t.flags}, barrier);
        }
        ring.advance();
    }

    // Called by a whole warp. False when there are no more.
    INLINE bool pop(Tile& tile) {
        ring.wait_full();
        const u32 from = tiles + ring.slot * sizeof(Tile);
        const int4 a = load_shared<int4>(from), b = load_shared<int4>(from + 16);
        // Broadcasting tells the compiler that the warp agrees, so that it branches on these without diverging.
        tile = Tile{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}.from_lane(0);
        // An arrival alone does not keep the next tile's asynchronous store behind these loads. This test does, since
        // it needs every word, and it costs less than a fence. The broadcast does not: the assembler drops it.
        if (tile.is_none()) return false;
        __syncwarp();
        if (threadIdx.x % 32 == 0) remote_arrive(in_cta(ring.empty(), 0));
        ring.advance();
        return true;
    }
};
