// Transposes a contiguous matrix. A CTA of 256 threads takes a square through shared memory.
#pragma once
#include "ptx.cuh"

template <class T> struct Transpose {
    static constexpr int SIDE = 64;

    struct Arguments {
        const T* from;
        T* to;
        i64 rows, columns;
    };

    static INLINE void run(const Arguments& x) {
        __shared__ T square[SIDE][SIDE + 4 / sizeof(T)];
        const u32 across = (x.columns + SIDE - 1) / SIDE, lane = threadIdx.x % SIDE, first = threadIdx.x / SIDE;
        const i64 row = i64(blockIdx.x / across) * SIDE, column = i64(blockIdx.x % across) * SIDE;
        follow_previous_kernel();
        T held[SIDE / 4] = {};
        UNROLL for (int i = 0; i < SIDE / 4; i++)
            if (row + first + 4 * i < x.rows && column + lane < x.columns)
                held[i] = x.from[(row + first + 4 * i) * x.columns + column + lane];
        UNROLL for (int i = 0; i < SIDE / 4; i++) square[first + 4 * i][lane] = held[i];
        __syncthreads();
        UNROLL for (int i = first; i < SIDE; i += 4)
            if (column + i < x.columns && row + lane < x.rows)
                x.to[(column + i) * x.rows + row + lane] = square[lane][i];
    }
};
