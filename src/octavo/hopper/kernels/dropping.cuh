// The dropout of adapters. No mask is stored: whether an element of [tokens, channels] is kept is a hash of its place.
#pragma once
#include "parts.cuh"
#include "rules.cuh"

struct Mask {
    const u64* seed;
    u32 threshold;

    INLINE bool keeps(u32 first_key, u32 second_key) const { return first_key * second_key >= threshold; }
};

// Copies FP8 values in whole blocks, with zeros for those that are dropped. A CTA takes one block of 128 lines, and a
// thread 16 bytes in each of 8 lines. The lines are tokens, or in the blocked layout channels.
struct DropBytes {
    struct Arguments {
        Mask mask;
        const u8* from;
        u8* to;  // [blocks, lines, 128]
        i64 block_stride, line_stride;
        int blocks, lines, of_tokens;
    };

    static INLINE void run(const Arguments& x) {
        const int block = blockIdx.x % x.blocks, first = blockIdx.x / x.blocks * BLOCK + threadIdx.x / 8;
        const int byte = threadIdx.x % 8 * 16;
        follow_previous_kernel();
        const u8* from = x.from + block * x.block_stride + first * x.line_stride + byte;
        uint4 vectors[8] = {};
        UNROLL for (int i = 0; i < 8; i++)
            if (first + 16 * i < x.lines) vectors[i] = *reinterpret_cast<const uint4*>(from + 16 * i * x.line_stride);
        const u64 seed = *x.mask.seed;
        u32 keys[16];
        UNROLL for (int j = 0; j < 16; j++) keys[j] = noise_key(seed, !x.of_tokens, block * BLOCK + byte + j);
        UNROLL for (int i = 0; i < 8; i++) {
            const int line = first + 16 * i;
            const u32 key = noise_key(seed, x.of_tokens, line);
            u32 words[4] = {vectors[i].x, vectors[i].y, vectors[i].z, vectors[i].w};
            UNROLL for (int j = 0; j < 16; j++)
                if (!x.mask.keeps(key, keys[j])) words[j / 4] &= ~(0xFFu << j % 4 * 8);
            uint4* to = reinterpret_cast<uint4*>(x.to + (i64(block) * x.lines + line) * BLOCK + byte);
            if (line < x.lines) *to = {words[0], words[1], words[2], words[3]};
        }
    }
};

// An epilogue that stores the product's kept elements. `Sum` is a `StoreSum` of 128 columns, which serves if it ADDS.
template <class T, class Sum, bool ADDS> struct StoreKept : EpilogueBase {
    static constexpr int SLABS = Sum::SLABS, INPUTS = ADDS ? SLABS : 0;

    struct Arguments {
        typename Sum::Arguments sum;
        Mask mask;
    };

    const Arguments& x;
    u64 seed = *x.mask.seed;

    static INLINE constexpr int results(int) { return SLABS; }

    static INLINE Destination source(const Arguments& x, const Strip& strip, int slab) {
        return Sum::source(x.sum, strip, slab);
    }

    static INLINE Destination destination(const Arguments& x, const Strip& strip, int round, int slab) {
        return Sum::destination(x.sum, strip, round, slab);
    }

    INLINE void begin(const Strip&) {}

    INLINE void stage(const Strip& strip, const float* total, int round) const {
        const u32 rows[2] = {noise_key(seed, true, row(strip, 0)), noise_key(seed, true, row(strip, 1))};
        float kept[BLOCK / 2];
        UNROLL for (int i = 0; i < BLOCK / 2; i++) {
            const u32 key = noise_key(seed, false, strip.column + i / 4 * 8 + slabs.lane % 4 * 2 + i % 2);
            kept[i] = x.mask.keeps(rows[i / 2 % 2], key) ? total[i] : 0;
        }
        if constexpr (ADDS) Sum{{slabs}, x.sum}.stage(strip, kept, round);
        else slabs.put<T, SLABS>(kept);
    }
};

// An epilogue that adds a 16-bit matrix to a tile of 128 columns, for an `Inner` one that has inputs and one round.
template <class T, class Inner> struct WithTerm : EpilogueBase {
    static constexpr int WIDTH = 64, INPUTS = Inner::INPUTS + BLOCK / WIDTH, SLABS = INPUTS;
    static_assert(SLABS >= Inner::SLABS);

    struct Arguments {
        typename Inner::Arguments inner;
        Output term;
    };

    const Arguments& x;
    Inner inner{{slabs}, x.inner};

    static INLINE constexpr int results(int round) { return Inner::results(round); }

    static INLINE Destination source(const Arguments& x, const Strip& strip, int slab) {
        if (slab < Inner::INPUTS) return Inner::source(x.inner, strip, slab);
        return {x.term, 0, strip.column + (slab - Inner::INPUTS) * WIDTH};
    }

    static INLINE Destination destination(const Arguments& x, const Strip& strip, int round, int slab) {
        return Inner::destination(x.inner, strip, round, slab);
    }

    INLINE void begin(const Strip& strip) { inner.begin(strip); }

    INLINE void stage(const Strip& strip, const float* total, int round) const {
        float sums[BLOCK / 2];
        UNROLL for (int i = 0; i < BLOCK / 4; i++) {
            const float2 term = unpack<T>(load_shared<u32>(slabs.pair_address<T>(Inner::INPUTS, i % 2, i / 2)));
            sums[2 * i] = total[2 * i] + term.x, sums[2 * i + 1] = total[2 * i + 1] + term.y;
        }
        inner.stage(strip, sums, round);
    }
};
