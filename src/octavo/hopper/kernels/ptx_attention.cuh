// The PTX that attention adds to the GEMM's.
#pragma once
#include "ptx_mma.cuh"

// Returns when all but the last PENDING commits have finished.
template <int PENDING> INLINE void mma_wait_but() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// `pin`, for an operand in registers.
template <int COUNT> INLINE void pin_pairs(u32* a) {
    UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(a[i])::"memory");
}

#define HELD_MMA(kind, layout, slots, A, B, KEEP, ...)                                                     \
    asm volatile("{.reg .pred p; .reg .b64 b; setp.ne.b32 p, " KEEP ", 0; mov.b64 b, {" B ", 0x40000040};" \
                 " wgmma.mma_async.sync.aligned." kind " {" slots "}, {" A "}, b, p, 1, 1" layout ";}"     \
                 : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"(int(keep)), "n"(MN_MAJOR))
#define HELD_BY_TYPE(shape, layout, ...)                                                     \
    if constexpr (same<E, bf16>) HELD_MMA(shape "k16.f32.bf16.bf16", layout, __VA_ARGS__);   \
    else if constexpr (same<E, f16>) HELD_MMA(shape "k16.f32.f16.f16", layout, __VA_ARGS__); \
    else HELD_MMA(shape "k32.f32.e4m3.e4m3", "", __VA_ARGS__)

// `mma`, with A in registers, which must not change until the wait. a[2h + r] has, of the thread's row r, the four
// bytes from 16h + 4 (lane % 4) on. In 16 bits that is the pair which an accumulator has in d[4h + 2r] and the next.
template <int N, class B_> INLINE void mma_held(float* d, const u32* a, u32 b, bool keep = true) {
    using E = typename Stored<B_>::Element;
    constexpr int MN_MAJOR = Stored<B_>::MN_MAJOR;
    static_assert(N == 64 || N == 128);
    if constexpr (N == 64) {
        HELD_BY_TYPE("m64n64", ", %38", SLOTS_32, "%32, %33, %34, %35", "%36", "%37", TIE_32(0));
    } else {
        HELD_BY_TYPE("m64n128", ", %70", SLOTS_64, "%64, %65, %66, %67", "%68", "%69", TIE_32(0), TIE_32(32));
    }
}

#define WORDS_4(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define WORDS_16(i) WORDS_4(i), WORDS_4(i + 4), WORDS_4(i + 8), WORDS_4(i + 12)
#define INTEGER_MMA(shape, slots, A, B, KEEP, ...)                                              \
    asm volatile("{.reg .pred p; .reg .b64 a, b; setp.ne.b32 p, " KEEP ", 0;"                   \
                 " mov.b64 a, {" A ", 0x40000040}; mov.b64 b, {" B ", 0x40000040};"             \
                 " wgmma.mma_async.sync.aligned." shape "k32.s32.s8.s8 {" slots "}, a, b, p;}" \
                 : __VA_ARGS__ : "r"(a), "r"(b), "r"(int(keep)))

// `mma`, on signed bytes.
template <int N> INLINE void mma_integers(u32* d, u32 a, u32 b, bool keep) {
    static_assert(N == 64 || N == 128);
    if constexpr (N == 64) INTEGER_MMA("m64n64", SLOTS_32, "%32", "%33", "%34", WORDS_16(0), WORDS_16(16));
    else INTEGER_MMA("m64n128", SLOTS_64, "%64", "%65", "%66", WORDS_16(0), WORDS_16(16), WORDS_16(32), WORDS_16(48));
}

INLINE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// A small integer plus 1.5 * 2^23. Written in C++, it costs copies of registers.
INLINE float biased(u32 integer) {
    float value;
    asm("{.reg .b32 sum; add.u32 sum, %1, 0x4B400000; mov.b32 %0, sum;}" : "=f"(value) : "r"(integer));
    return value;
}

INLINE u32 warp_max(u32 value) {
    asm volatile("redux.sync.max.u32 %0, %0, 0xFFFFFFFF;" : "+r"(value));
    return value;
}

// Of BF16 values.
INLINE u32 add_pairs(u32 a, u32 b) {
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
