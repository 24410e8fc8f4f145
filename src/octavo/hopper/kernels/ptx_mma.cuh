// The PTX of warpgroup MMAs.
#pragma once
#include "types.cuh"

INLINE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
INLINE void mma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving uses of an accumulator across an asynchronous MMA.
template <int COUNT> INLINE void pin(float* d) {
    UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(d[i])::"memory");
}

#define SLOTS_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, " \
    "%23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SLOTS_64 SLOTS_32 ", " \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, " \
    "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TIE_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define TIE_16(i) TIE_4(i), TIE_4(i + 4), TIE_4(i + 8), TIE_4(i + 12)
#define TIE_32(i) TIE_16(i), TIE_16(i + 16)
// A descriptor's high word is constant: K-major, 128-byte swizzle, 1024 bytes from one group of 8 rows to the next.
#define MMA(shape, slots, A, B, KEEP, ...)                                                          \
    asm volatile("{.reg .pred p; .reg .b64 a, b; setp.ne.b32 p, " KEEP ", 0;"                       \
                 " mov.b64 a, {" A ", 0x40000040}; mov.b64 b, {" B ", 0x40000040};"                 \
                 " wgmma.mma_async.sync.aligned." shape ".f32.e4m3.e4m3 {" slots "}, a, b, p, 1, 1;}" \
                 : __VA_ARGS__ : "r"(a), "r"(b), "r"(int(keep)))

// d[64, N] = A[64, 32] B[N, 32]^T, plus d if `keep`, by one warpgroup. `a` and `b` are addresses / 16.
// Lane l of warp w holds, in d[4j + 2r + c], row 16w + 8r + l / 4 and column 8j + 2 (l % 4) + c.
template <int N> INLINE void mma(float* d, u32 a, u32 b, bool keep) {
    static_assert(N == 64 || N == 128);
    if constexpr (N == 64) MMA("m64n64k32", SLOTS_32, "%32", "%33", "%34", TIE_32(0));
    else MMA("m64n128k32", SLOTS_64, "%64", "%65", "%66", TIE_32(0), TIE_32(32));
}
