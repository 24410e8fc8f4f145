// How a GEMM over groups of rows quantises one 128x128 tile of its own BF16 weights, to the bits of quantize.cuh. The
// tile comes into a stage in two boxes, and the math warps convert it. The weights of an empty group are never read.
//
// weights_ahead.cuh does that once for all the rows of a group, and weights_staged.cuh for each tile of them.
#pragma once
#include "gemm.cuh"
#include "patch.cuh"
#include "ptx_warp.cuh"

// A group's blocks along K are counted through both halves, gate and up.
struct Weights {
    static constexpr int BOX_BYTES = BLOCK * BLOCK, TILE_BYTES = 2 * BOX_BYTES;
    TensorMap halves[2];  // [groups, lines, K], or if `transposed` [groups, K, lines].
    int lines, half_blocks, transposed;
    int ready;                    // If so, they are in E4M3 already, and only `transposed`. A tile is then one box.
    int pass_lines, pass_blocks;  // These lead to a tile's second pass. If both are zero, it has none.

    INLINE void load(u32 to, int group, int line, int block, u32 barrier) const {
        const int half = block >= half_blocks, k = (block - half * half_blocks) * BLOCK;
        UNROLL for (int box = 0; box < 2 - ready; box++)
            load_box<true>(to + box * BOX_BYTES, halves[half], (transposed ? line : k) + 64 * box,
                           transposed ? k : line, group, barrier);
    }

    // Thread t gives 8 lines from 8 (t / 16), with 8 of K from 8 (t % 16). Where K runs down the stage, neighbours read
    // their rows in different orders, so that they use different banks.
    INLINE u32 twist() const { return transposed ? threadIdx.x % 8 : 0; }

    INLINE Patch<bf16> read(u32 from) const {
        const u32 t = threadIdx.x, down = transposed ? t % 16 : t / 16, across = transposed ? t / 16 : t % 16;
        const u32 first = from + across / 8 * BOX_BYTES + down * 8 * 128 + across % 8 * 16;
        Patch<bf16> patch;
        UNROLL for (u32 i = 0; i < 8; i++) {
            const uint4 v = load_shared<uint4>(first ^ twist() * (128 + 16) ^ i * (128 + 16));
            patch.words[i][0] = v.x, patch.words[i][1] = v.y, patch.words[i][2] = v.z, patch.words[i][3] = v.w;
        }
        return patch;
    }

    // The factor is a power of two, so its product in BF16 is exact wherever E4M3 is not zero.
    INLINE Lines convert(Patch<bf16>& patch, Scale scale) const {
        UNROLL for (int i = 0; i < 32; i++)
            patch.words[i / 4][i % 4] = scale_pair(patch.words[i / 4][i % 4], __float_as_uint(scale.inverse) >> 16);
        if (!transposed) return patch.quantize<PER_TILE, false>({1, 1});
        return untwist(patch.quantize<PER_TILE, true>({1, 1}));
    }

    // What `read` and `convert` would give, for a tile that is `ready`.
    INLINE Lines turn(u32 from) const {
        const u32 first = from + threadIdx.x % 16 * 8 * 128 + threadIdx.x / 16 * 8;
        uint2 rows[8];
        UNROLL for (u32 i = 0; i < 8; i++) rows[i] = load_shared<uint2>(first ^ twist() * (128 + 16) ^ i * (128 + 16));
        // Bytes of `line` and the next, from two rows.
        const auto pair = [&](int row, int line) {
            const uint2 a = rows[row], b = rows[row + 1];
            return __byte_perm(line < 4 ? a.x : a.y, line < 4 ? b.x : b.y, line & 2 ? 0x7362 : 0x5140);
        };
        Lines lines;
        UNROLL for (int i = 0; i < 8; i++) {
            const u32 which = i % 2 ? 0x7632 : 0x5410;
            lines.bytes[i] = {__byte_perm(pair(0, i), pair(2, i), which), __byte_perm(pair(4, i), pair(6, i), which)};
        }
        return untwist(lines);
    }

    INLINE Lines untwist(Lines lines) const {
        const u32 order = 0x3210 ^ twist() * 0x1111;
        UNROLL for (uint2& v : lines.bytes) v = {__byte_perm(v.x, v.y, order), __byte_perm(v.x, v.y, order ^ 0x4444)};
        return lines;
    }
};

// Where the math warps meet to find a tile's scale. Shared memory: each warp's amax, for two meetings; then a barrier.
struct Meeting {
    static constexpr int MAXIMA_BYTES = 8 * 4, BYTES = 2 * MAXIMA_BYTES + 16;
    u32 shared, parity = 0;

    INLINE u32 barrier() const { return shared + 2 * MAXIMA_BYTES; }
    INLINE void init(u32 math_warps) const { barrier_init(barrier(), math_warps * VOICES); }
    INLINE void wait() { barrier_wait(barrier(), parity), parity ^= 1; }

    INLINE void arrive() const {
        __syncwarp();
        if (threadIdx.x % 32 < VOICES) barrier_arrive(barrier());
        __syncwarp();
    }

    // This needs every word of the patch, so their place is free after it.
    INLINE void bring(const Patch<bf16>& patch) const {
        const u32 pair = patch.top() & 0x7FFF7FFF;
        const u32 top = __reduce_max_sync(ALL_LANES, max(pair << 16, pair >> 16 << 16));
        if (threadIdx.x % 32 == 0)
            store_shared(shared + parity * MAXIMA_BYTES + threadIdx.x / 32 * 4, __uint_as_float(top));
        arrive();
    }

    INLINE Scale scale() {
        const u32 maxima = shared + parity * MAXIMA_BYTES;
        wait();
        return scale_for(__uint_as_float(__reduce_max_sync(ALL_LANES, load_shared<u32>(maxima + threadIdx.x % 8 * 4))));
    }
};
