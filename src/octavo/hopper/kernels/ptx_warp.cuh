// The PTX of one warp's matrix product, and of decoding its operands.
#pragma once
#include "types.cuh"

// d [16, 8] += a [16, 16] b [16, 8], in pairs of BF16 along K. Lane 4g + t holds, of d, columns 2t and 2t + 1 of rows g
// and g + 8; of a, pair t of those rows and then their pair t + 4; and of b, pairs t and t + 4 of column g.
INLINE void warp_mma(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Both halves of `pair` times one BF16 factor. Subnormals are kept.
INLINE u32 scale_pair(u32 pair, u16 factor) {
    asm("{.reg .b32 both; mov.b32 both, {%1, %1}; mul.rn.bf16x2 %0, %0, both;}" : "+r"(pair) : "h"(factor));
    return pair;
}

// The bits of `ones` where MASK has a one, and those of `zeros` elsewhere. The compiler would take two instructions.
template <u32 MASK> INLINE u32 merge_bits(u32 ones, u32 zeros) {
    asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(ones) : "r"(zeros), "n"(MASK));
    return ones;
}
