// Quantises the operands of 8-bit attention. For each slot of each head, it writes two slabs of 128 x 128 bytes:
//
//   by tokens    a row for each token. q and k are INT8, after a Hadamard transform of each 32 channels; others E4M3.
//   by channels  a row for each channel, in E4M3, for the products that sum over tokens.
//
// Each slab has one scale. In the second, each 16 tokens lie in the order in which `pack_quads` leaves scores.
#pragma once
#include "attention_rows.cuh"

// One operand. `tiles` and `scales` are [heads, slots].
struct TiledHeads {
    JobLayout layout;
    HeadRows rows;
    uint2* tiles;
    float2* scales;
    int slots, heads, rotated, centred;
};

template <class T> struct AttentionTiles {
    // If the operand is the output's gradient, `y` gives its means, and `peaks` are cleared for the next pass.
    struct Arguments {
        TiledHeads operands[3];
        HeadRows y;
        float* means;
        u32* peaks;
        int count, peak_count;
    };

    // A thread has 8 channels of the 8 tokens that lie together in the second slab.
    using Values = float[8][8];
    static INLINE int vector() { return threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8; }
    static INLINE int octet() { return threadIdx.x / 64 * 4 + threadIdx.x % 32 / 8; }
    static INLINE int token(int i) { return octet() / 2 * 16 + octet() % 2 * 4 + i / 4 * 2 + i / 2 % 2 * 8 + i % 2; }

    struct Task {
        Job job;
        int which, tile, length;
    };

    // The next tile is fetched while one is worked on.
    static INLINE void run(const Arguments& x) {
        follow_previous_kernel();
        for (int i = blockIdx.x * 256 + threadIdx.x; i < x.peak_count; i += gridDim.x * 256) x.peaks[i] = 0;
        Task next = start(x, blockIdx.x);
        ROLLED for (int index = blockIdx.x, turn = 0; index < x.count;) {
            const Task task = next;
            uint4 words[8];
            UNROLL for (int i = 0; i < 8; i++)
                words[i] = read(x.operands[task.which].rows, task.job, task.job.row + token(i));
            if ((index += gridDim.x) < x.count) next = start(x, index);
            Values v;
            UNROLL for (int i = 0; i < 8; i++) widen_vector(v[i], words[i]);
            if (task.job.steps > 0) quantize(x, task, v, turn);
        }
    }

    static INLINE Task start(const Arguments& x, u32 index) {
        Task task{};
        for (; index >= x.operands[task.which].slots * x.operands[task.which].heads; task.which++)
            index -= x.operands[task.which].slots * x.operands[task.which].heads;
        const TiledHeads& operand = x.operands[task.which];
        task.job = operand.layout.locate(index / operand.heads, task.length);
        task.job.head = index % operand.heads;
        task.tile = task.job.head * operand.slots + index / operand.heads;
        if (const int row = task.job.row + threadIdx.x / 2, first = threadIdx.x % 2 * 8; row >= 0) {
            if (8 * first < operand.rows.size) prefetch_to_l2(operand.rows.at(task.job, row) + first);
            if (8 * first < x.y.size) prefetch_to_l2(x.y.at(task.job, row) + first);
        }
        return task;
    }

    static INLINE void quantize(const Arguments& x, const Task& task, Values& v, int& turn) {
        const TiledHeads& operand = x.operands[task.which];
        const Job& job = task.job;
        const i64 tile = task.tile;
        uint2* slabs = operand.tiles + tile * (2 * BLOCK * 16);
        if (operand.centred) centre(v, operand.rows, job, task.length);
        const float amax = largest(v, turn);
        const Scale scale = scale_for(amax);
        UNROLL for (int i = 0; i < 64; i++) v[i / 8][i % 8] *= scale.inverse;
        UNROLL for (int c = 0; c < 8; c++) {
            float w[8];
            UNROLL for (int i = 0; i < 8; i++) w[i] = v[i][c];
            if (x.means) carry_error(w, w + 1), carry_error(w + 1, w + 4), carry_error(w + 4, w + 5);
            slabs[(BLOCK + 8 * vector() + c) * 16 + octet()] = {pack_fp8<e4m3>(w), pack_fp8<e4m3>(w + 4)};
        }
        // A tile of zeros must not count as large where scales are compared.
        float2 scales = {amax == 0 ? 0 : scale.value, amax == 0 ? 0 : scale.value};
        if (operand.rotated) {
            scales.x *= write_integers(v, slabs, turn);
        } else {
            uint2 rows[8];
            UNROLL for (int i = 0; i < 8; i++)
                slabs[token(i) * 16 + vector()] = rows[i] = {pack_fp8<e4m3>(v[i]), pack_fp8<e4m3>(v[i] + 4)};
            if (x.means) write_means(rows, scales.x, x.y, job, x.means + tile * BLOCK);
        }
        if (threadIdx.x == 0) operand.scales[tile] = scales;
    }

    static INLINE uint4 read(const HeadRows& rows, const Job& job, int row) {
        return row >= 0 && 8 * vector() < rows.size ? rows.at(job, row)[vector()] : uint4{};
    }

    static INLINE void widen_vector(float* to, uint4 words) {
        const float2 pairs[4] = {unpack<T>(words.x), unpack<T>(words.y), unpack<T>(words.z), unpack<T>(words.w)};
        UNROLL for (int c = 0; c < 8; c++) to[c] = pick(pairs[c / 2], c % 2);
    }

    // Softmax ignores a vector that all of a sequence's keys share. The mean of 32 serves as well as that of all.
    static INLINE void centre(Values& v, const HeadRows& rows, const Job& job, int length) {
        float sums[8] = {};
        _Pragma("unroll 4") for (int i = 0; i < 8; i++) {
            float sample[8];
            widen_vector(sample, read(rows, job, i64(2 * (threadIdx.x % 32 / 8 * 8 + i) + 1) * length / 64));
            UNROLL for (int c = 0; c < 8; c++) sums[c] += sample[c];
        }
        UNROLL for (int c = 0; c < 8; c++) {
            UNROLL for (int bit = 8; bit < 32; bit *= 2) sums[c] += __shfl_xor_sync(ALL_LANES, sums[c], bit);
            UNROLL for (int i = 0; i < 8; i++) v[i][c] -= job.row + token(i) >= 0 ? sums[c] / 32 : 0;
        }
    }

    // A gradient that is not zero takes on half the rounding error of the token before. A thread has two runs of 4.
    static INLINE void carry_error(const float* from, float* to) {
        const float2 rounded = unpack_e4m3(pack_e4m3(from[0], from[2]));
        UNROLL for (int i = 0; i < 4; i += 2)
            if (to[i] != 0) to[i] = fmaf(from[i] - pick(rounded, i / 2), 0.5f, to[i]);
    }

    // The tile's largest magnitude, or NaN.
    static INLINE float largest(const Values& v, int& turn) {
        __shared__ u32 of_warp[2][8];
        turn ^= 1;
        float tops[4] = {};
        UNROLL for (int i = 0; i < 64; i++) tops[i % 4] = max_or_nan(tops[i % 4], fabsf(v[i / 8][i % 8]));
        const float top = max_or_nan(max_or_nan(tops[0], tops[1]), max_or_nan(tops[2], tops[3]));
        const u32 bits = warp_max(__float_as_uint(top) & 0x7FFFFFFF);
        if (threadIdx.x % 32 == 0) of_warp[turn][threadIdx.x / 32] = bits;
        __syncthreads();
        return __uint_as_float(warp_max(of_warp[turn][threadIdx.x % 8]));
    }

    // Returns the integers' unit.
    static INLINE float write_integers(Values& v, uint2* slab, int& turn) {
        UNROLL for (int i = 0; i < 8; i++) {
            UNROLL for (int bit = 1; bit < 8; bit *= 2)
                UNROLL for (int c = 0; c < 8; c++) {
                    if (c & bit) continue;
                    const float low = v[i][c], high = v[i][c + bit];
                    v[i][c] = low + high, v[i][c + bit] = low - high;
                }
            UNROLL for (int bit = 1; bit < 4; bit *= 2)
                UNROLL for (int c = 0; c < 8; c++)
                    v[i][c] = fmaf(v[i][c], threadIdx.x & bit ? -1.f : 1.f, __shfl_xor_sync(ALL_LANES, v[i][c], bit));
        }
        const float amax = largest(v, turn), factor = amax == 0 ? 0 : 127 * fast_reciprocal(amax);
        UNROLL for (int i = 0; i < 8; i++) {
            // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
            const auto code = [&](int c) { return __float_as_uint(fmaf(v[i][c], factor, 0x1.8p23f)); };
            const auto pair = [&](int c) { return __byte_perm(code(c), code(c + 1), 0x40); };
            const auto quad = [&](int c) { return __byte_perm(pair(c), pair(c + 2), 0x5410); };
            slab[token(i) * 16 + vector()] = {quad(0), quad(4)};
        }
        return amax * (1 / (127 * 5.656854249f));  // The transform lengthens a vector by the root of 32.
    }

    // From the gradient as it was rounded, so that a query's scores' gradients still sum to nearly zero.
    static INLINE void write_means(const uint2* rows, float scale, const HeadRows& y, const Job& job, float* means) {
        __shared__ float halves[2][BLOCK];
        uint4 words[8];
        UNROLL for (int i = 0; i < 8; i++) words[i] = read(y, job, job.row + token(i));
        UNROLL for (int i = 0; i < 8; i++) {
            float sum = 0, output[8];
            widen_vector(output, words[i]);
            UNROLL for (int c = 0; c < 8; c += 2) {
                const float2 pair = unpack_e4m3((c < 4 ? rows[i].x : rows[i].y) >> c % 4 * 8);
                sum = fmaf(pair.x, output[c], fmaf(pair.y, output[c + 1], sum));
            }
            UNROLL for (int bit = 1; bit < 8; bit *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, bit);
            if (threadIdx.x % 8 == 0) halves[vector() / 8][token(i)] = sum;
        }
        __syncthreads();
        if (threadIdx.x < BLOCK) means[threadIdx.x] = (halves[0][threadIdx.x] + halves[1][threadIdx.x]) * scale;
    }
};
