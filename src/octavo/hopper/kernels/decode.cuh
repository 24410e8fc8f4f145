// Quantised matrices to BF16, each element times its block's scale. Sixteen threads write 256 neighbouring bytes.
#pragma once
#include "coded.cuh"

template <class E, bool ALONG_ROWS> struct Decode {
    struct Arguments {
        Coded from;
        bf16* to;  // [matrices, rows, pitch]
        u32 pitch;
    };

    static INLINE void run(const Arguments& x) {
        const CodedPatch<E, ALONG_ROWS> patch(x.from);
        if (patch.columns <= 0) return;
        float scales[8];
        if (x.from.scale_type == E8M0_SCALES) {
            UNROLL for (int i = 0; i < 8; i++) {
                // Byte 0 is subnormal. Byte 255 is at first infinite, and zero times that is NaN.
                const float power = __uint_as_float(max(patch.scales[i] << 23, 1u << 22));
                scales[i] = fmaf(power, 0, power);
            }
        } else if (x.from.scale_type == E4M3_SCALES) {
            UNROLL for (int i = 0; i < 8; i++) scales[i] = unpack_e4m3(patch.scales[i]).x;
        } else {
            UNROLL for (int i = 0; i < 8; i++) scales[i] = x.from.scale_type ? __uint_as_float(patch.scales[i]) : 1;
        }
        bf16* to = x.to + (u64(patch.matrix) * x.from.rows + patch.row) * x.pitch + patch.column;
        UNROLL for (int i = 0; i < 8; i++, to += x.pitch) {
            const uint2 bytes = patch.bytes(i);
            u32 pairs[4];
            UNROLL for (int j = 0; j < 4; j++) {
                const float2 v = unpack<f16>(patch.halves(bytes, j));
                pairs[j] = pack<bf16>(v.x * scales[ALONG_ROWS ? i : 2 * j], v.y * scales[ALONG_ROWS ? i : 2 * j + 1]);
            }
            if (i < patch.rows) *reinterpret_cast<uint4*>(to) = {pairs[0], pairs[1], pairs[2], pairs[3]};
        }
    }
};
