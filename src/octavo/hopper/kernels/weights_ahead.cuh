// Lets a GEMM over groups of rows quantise its weights a little before it needs them.
//
// A pass of its own leaves the tensor cores idle while memory works. Here the schedulers queue *batches* of weight
// tiles between the GEMM's tiles, so some SMs read weights while the others multiply. A batch goes through the
// loader's stages and the math warps, and into global memory.
//
// A *panel* is what one column of a group's tiles reads. The loaders wait until all its batches are counted as stored.
// That cannot deadlock: batches are claimed in order, and a tile is queued only when all its batches are claimed.
#pragma once
#include "two_sums.cuh"
#include "weights.cuh"

struct BatchedWork : Work {
    static constexpr bool CHORES = true;
    Weights weights;
    u8* data;       // [groups, group_blocks, lines, 128]
    float* scales;  // [groups, group_blocks, blocks of lines]
    u32* progress;  // The batches claimed, then for each panel the CTAs' shares that are stored. All start at zero.
    int group_blocks, depth;    // The blocks along K of a group, and of a pass.
    int batch_blocks, batches;  // A batch's length along K, and how many a panel has.
    int lead;                   // How many batches are claimed before they are needed.

    INLINE u32* count_of(const Tile& tile) const {
        return progress + 1 + tile.group * column_tiles + tile.column / tile_columns;
    }

    // One thread, when the math warps have stored their share of a batch.
    INLINE void count_stored(const Tile& batch) const { count_up(count_of(batch)); }
};

// A CTA's share of a batch is a `Tile`: `rows` blocks from `first_k`, of 128 lines from `a_row`, in `k_blocks` steps.
struct RaggedAhead : RaggedM {
    using Work = BatchedWork;
    const Work& x;
    int claimed = 0;  // At least.

    INLINE RaggedAhead(const Work& x) : RaggedM{x}, x(x) {}

    INLINE int per_group() const { return x.column_tiles * x.batches; }

    // Queues batches until those that are due before a pair are claimed. The first band of rows needs every panel.
    INLINE void prepare(TileQueue<4>& queue, const Tile& tile, int index) {
        const Span span = x.groups.spans()[tile.group];
        const int height = band_height(span.blocks, x);
        const int within = min(index - span.first_block * x.column_tiles, height * x.column_tiles);
        const int due = tile.group * per_group() + within * x.batches / height + x.batches + x.lead;
        claim(queue, __shfl_sync(ALL_LANES, due, 1));
    }

    INLINE void finish(TileQueue<4>& queue) { claim(queue, x.groups.count * per_group()); }

    INLINE void claim(TileQueue<4>& queue, int due) {
        const int all = x.groups.count * per_group();
        due = min(due, all);
        while (claimed < due) {
            queue.wait_for_room(x.ahead);
            int index = all;
            if (threadIdx.x % 32 == 0) {
                claimed = atomicAdd(x.progress, 0);
                if (claimed < due) index = atomicAdd(x.progress, 1), claimed = index + 1;
            }
            index = __shfl_sync(ALL_LANES, index, 0), claimed = __shfl_sync(ALL_LANES, claimed, 0);
            if (index >= all) break;
            const Span span = x.groups.spans()[index / per_group()];
            if (span.rows) queue.push(share(index, threadIdx.x % 2));
            else if (threadIdx.x % 32 == 0)
                atomicMax(x.progress, x.groups.blocks()[span.first_block].group * per_group());
            __syncwarp();
        }
        queue.ring.wait_empty();
    }

    // Each CTA takes a pass; or if there is only one, half the blocks.
    INLINE Tile share(int index, int rank) const {
        const Weights& w = x.weights;
        const int panel = index / x.batches, first = index % x.batches * x.batch_blocks;
        const int column = panel % x.column_tiles * x.tile_columns, line = column + rank * w.pass_lines;
        const int blocks = min(x.depth - first, x.batch_blocks), split = !w.pass_lines && !w.pass_blocks;
        const int steps = (blocks + split) >> split, skipped = rank * split * steps;
        return {line, 0, line < w.lines ? min(blocks - skipped, steps) : 0, column, panel / x.column_tiles,
                first + skipped + rank * w.pass_blocks, steps, Tile::CHORE};
    }
};

// Each warp's function takes whatever the queue gave, and returns whether that was a batch.
template <class Loader> struct Chores<BatchedWork, Loader> {
    static constexpr int BYTES = Meeting::BYTES;
    static_assert(Loader::STAGE_BYTES >= Weights::TILE_BYTES && Loader::SCALES == BY_PASS);
    const BatchedWork& x;
    Meeting warps;

    INLINE void init(u32 math_warps) const { warps.init(math_warps); }

    // Each loader waits for itself, so that its own loads, boxes included, are ordered after the batches' stores.
    INLINE void await(const Tile& tile) const {
        if (!(tile.flags & Tile::TAIL)) await_count(x.count_of(tile), 2 * x.batches);
    }

    INLINE bool load_operands(Loader& loader, const Tile& batch) const {
        if (!(batch.flags & Tile::CHORE)) return await(batch), fence_global_boxes(), false;
        ROLLED for (int step = 0; step < batch.k_blocks; step++, loader.ring.advance()) {
            loader.ring.wait_empty();
            if (!elected()) continue;
            const u32 full = loader.ring.full();
            if (step < batch.rows) x.weights.load(loader.stage(), batch.group, batch.a_row, batch.first_k + step, full);
            barrier_expect(full, step < batch.rows ? Weights::TILE_BYTES >> x.weights.ready : 0);
        }
        __syncwarp();
        return true;
    }

    INLINE bool load_scales(Loader& loader, const Tile& batch) const {
        if (!(batch.flags & Tile::CHORE)) return await(batch), false;
        ROLLED for (int step = 0; step < batch.k_blocks; step++, loader.ring.advance()) {
            loader.ring.wait_empty();
            barrier_arrive(loader.ring.full());
        }
        return true;
    }

    // The math warps convert each tile while they meet over the next.
    INLINE bool compute(Loader& loader, const Tile& batch) {
        if (!(batch.flags & Tile::CHORE)) return false;
        if (x.weights.ready) return turn(loader, batch), true;
        Patch<bf16> even = read(loader), odd;
        pass_on(loader, even);
        ROLLED for (int step = 0; advance(loader, batch, step, even, odd); step += 2)
            if (!advance(loader, batch, step + 1, odd, even)) break;
        return true;
    }

    INLINE bool advance(Loader& loader, const Tile& batch, int step, Patch<bf16>& patch, Patch<bf16>& next) {
        const bool more = step + 1 < batch.k_blocks;
        if (more) next = read(loader);
        const Scale scale = warps.scale();
        if (more) pass_on(loader, next);
        if (step < batch.rows) {
            write(batch, step, x.weights.convert(patch, scale));
            const i64 at = matrix(batch, step) * ceil_div(x.weights.lines, BLOCK) + batch.a_row / BLOCK;
            if (threadIdx.x == 0) x.scales[at] = scale.value;
        }
        __syncwarp();
        return more;
    }

    INLINE Patch<bf16> read(const Loader& loader) const {
        loader.ring.wait_full();
        return x.weights.read(loader.stage());
    }

    INLINE void pass_on(Loader& loader, const Patch<bf16>& patch) const {
        warps.bring(patch);
        loader.release();
        loader.ring.advance();
    }

    // A store needs all that its thread has read, so the stage is free after it.
    INLINE void turn(Loader& loader, const Tile& batch) const {
        ROLLED for (int step = 0; step < batch.k_blocks; step++, loader.ring.advance()) {
            loader.ring.wait_full();
            if (step < batch.rows) write(batch, step, x.weights.turn(loader.stage()));
            __syncwarp();
            loader.release();
        }
    }

    INLINE i64 matrix(const Tile& batch, int step) const { return batch.group * x.group_blocks + batch.first_k + step; }

    INLINE void write(const Tile& batch, int step, const Lines& tile) const {
        const int lines = x.weights.lines, line = batch.a_row + threadIdx.x / 16 * 8;
        uint2* to = reinterpret_cast<uint2*>(x.data + (matrix(batch, step) * lines + line) * BLOCK) + threadIdx.x % 16;
        UNROLL for (int i = 0; i < 8; i++)
            if (i < lines - line) to[16 * i] = tile.bytes[i];
    }
};
