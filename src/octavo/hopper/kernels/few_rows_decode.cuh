// Turns eight packed weights and their block's scale into four pairs of BF16, exactly.
#pragma once
#include "numbers.cuh"
#include "ptx_warp.cuh"

// Weights are E2M1 if FP4, else E4M3. Scales are E8M0 if POWERS, else E4M3.
template <bool FP4, bool POWERS> struct Decoder {
    using Codes = Either<FP4, u32, uint2>;

    // An E2M1 code in the lowest exponent bits of a BF16 is its value over 2^126. An E4M3 scale has room to undo all
    // but 2^8 of that, which is left to the epilogue. An E8M0 scale has none, and so takes a second multiplication.
    static constexpr bool FOLDED = FP4 && !POWERS;
    static constexpr float LEFT_OVER = FOLDED ? 256 : 1;

    // Two stored scales as a pair of factors for `weights`.
    static INLINE u32 factors(u32 low, u32 high) {
        if constexpr (POWERS) {
            // Byte 0 is a subnormal. Byte 255 lands on infinity, and adding zero times that makes it NaN.
            const auto value = [](u32 code) {
                const float power = __uint_as_float(max(code << 23, 1u << 22));
                return fmaf(power, 0, power);
            };
            return pack<bf16>(value(low), value(high));
        } else {
            const float2 scales = unpack_e4m3(__byte_perm(low, high, 0x40));
            const u32 pair = pack<bf16>(scales.x, scales.y);
            return FOLDED ? scale_pair(pair, power_of_two(118)) : pair;
        }
    }

    static INLINE void weights(Codes codes, u16 factor, u32 (&pairs)[4]) {
        if constexpr (FP4) {
            // Pair i is codes i and i + 4. Signs move six bits further than magnitudes, two codes at a time.
            const u32 low = merge_bits<0x88008800>(codes << 8, codes << 2);
            const u32 high = merge_bits<0x88008800>(codes, codes >> 6);
            const u32 placed[] = {low << 4, low, high << 4, high};
            UNROLL for (int i = 0; i < 4; i++) {
                pairs[i] = placed[i] & 0x81C081C0;
                if constexpr (!FOLDED) pairs[i] = scale_pair(pairs[i], power_of_two(126));
            }
        } else {
            UNROLL for (int i = 0; i < 4; i++) {
                const float2 values = unpack_e4m3((i < 2 ? codes.x : codes.y) >> i % 2 * 16);
                pairs[i] = __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
            }
        }
        UNROLL for (int i = 0; i < 4; i++) pairs[i] = scale_pair(pairs[i], factor);
    }

    // Eight activations, paired as `weights` pairs its own. Any order along K will do that both sides share.
    static INLINE uint4 paired(uint4 v) {
        if constexpr (!FP4) return v;
        return {__byte_perm(v.x, v.z, 0x5410), __byte_perm(v.x, v.z, 0x7632),
                __byte_perm(v.y, v.w, 0x5410), __byte_perm(v.y, v.w, 0x7632)};
    }

    static INLINE u16 power_of_two(int exponent) { return (127 + exponent) << 7; }
};
