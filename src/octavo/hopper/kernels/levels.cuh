// A block of 128 values as bytes, from 1 to 255, that are one step apart, with 128 for zero. A dense MLP keeps gate and
// up so for backward. Even steps have a quarter of E4M3's error there, and take fewer instructions.
//
// Only the GEMM's epilogues read and write them, so a block lies in their order: the 32 bytes of each lane in turn.
#pragma once
#include "slabs.cuh"

// What one of four neighbouring lanes has of a row.
struct Levels {
    u32 words[8];
    float step;

    // From pairs of T. The step is a BF16 number, so that `value` is exact.
    template <class T> static INLINE Levels of(const u32 (&pairs)[16]) {
        u32 larger[2] = {pairs[0], pairs[1]};
        UNROLL for (int j = 2; j < 16; j++) larger[j % 2] = larger_magnitudes<T>(larger[j % 2], pairs[j]);
        u32 both = larger_magnitudes<T>(larger[0], larger[1]);
        UNROLL for (int by = 1; by < 4; by *= 2) both = larger_magnitudes<T>(both, __shfl_xor_sync(ALL_LANES, both, by));
        const float amax = max_or_nan(fabsf(unpack<T>(both).x), fabsf(unpack<T>(both).y));
        Levels made;
        made.step = round_to<bf16>(max_or_nan(amax * (1 / 126.5f), 0x1p-126f), 0).x;
        const float inverse = fast_reciprocal(made.step);
        // The sum has no bits left for a fraction, so it ends in the level.
        const auto level = [=](float value) { return __float_as_uint(fmaf(value, inverse, 0x1p23f + 128)); };
        UNROLL for (int i = 0; i < 8; i++) {
            const float2 low = unpack<T>(pairs[2 * i]), high = unpack<T>(pairs[2 * i + 1]);
            made.words[i] = __byte_perm(__byte_perm(level(low.x), level(low.y), 0x40),
                                        __byte_perm(level(high.x), level(high.y), 0x40), 0x5410);
        }
        return made;
    }

    // The byte becomes part of the float 32768 + level.
    INLINE float value(int i) const {
        const float raised = __uint_as_float(__byte_perm(words[i / 4], 0x47000000, 0x7404 | i % 4 << 4));
        return fmaf(raised, step, -(32768 + 128) * step);
    }

    static INLINE u32 address(const Slabs& slabs, int slab, int r, int half) {
        return slabs.address(slab, 8 * r + slabs.lane / 4, slabs.lane % 4 * 32 + 16 * half);
    }

    INLINE void write(const Slabs& slabs, int slab, int r) const {
        UNROLL for (int i = 0; i < 8; i += 4)
            store_shared(address(slabs, slab, r, i / 4), uint4{words[i], words[i + 1], words[i + 2], words[i + 3]});
    }

    static INLINE Levels read(const Slabs& slabs, int slab, int r, float step) {
        const uint4 a = load_shared<uint4>(address(slabs, slab, r, 0)), b = load_shared<uint4>(address(slabs, slab, r, 1));
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}, step};
    }
};
