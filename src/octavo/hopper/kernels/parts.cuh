// For one GEMM that serves several weights, and one that adds to the residual stream.
#pragma once
#include "gemm.cuh"
#include "quantize.cuh"

// A pass of quantize.cuh over up to three matrices. Narrow weights are too small to fill the GPU one at a time.
template <class Pass> struct Together {
    struct Arguments {
        QuantizeArguments parts[3];
        u32 starts[3];  // Each part's first CTA.
    };

    static INLINE void run(const Arguments& x) {
        const int part = (blockIdx.x >= x.starts[1]) + (blockIdx.x >= x.starts[2]);
        Pass{Place::in_matrix(x.parts[part].source, blockIdx.x - x.starts[part]), x.parts[part]}.convert();
    }
};

// An epilogue that stores a product in up to three matrices, whose rows or columns each start on a multiple of 128.
// What lies between them is dropped, as is a matrix of no columns. By rows, the product ends with the last matrix.
template <class T, int COLUMNS, int SLABS_> struct StoreParts : EpilogueBase {
    static constexpr int SLABS = SLABS_, WIDTH = 128 / sizeof(T), ROUNDS = COLUMNS / WIDTH / SLABS;

    struct Arguments {
        Output parts[3];
        int starts[3], by_rows;
    };

    const Arguments& x;

    static INLINE constexpr int results(int) { return SLABS; }

    static INLINE Destination destination(const Arguments& x, const Strip& strip, int round, int slab) {
        const int column = strip.column + (round * SLABS + slab) * WIDTH, line = x.by_rows ? strip.row : column;
        const int part = (line >= x.starts[1]) + (line >= x.starts[2]);
        return {x.parts[part], 0, x.by_rows ? column : column - x.starts[part]};
    }

    INLINE void begin(const Strip&) {}

    INLINE void stage(const Strip&, const float* total, int round) const {
        slabs.put<T, SLABS>(total + round * SLABS * WIDTH / 2);
    }
};

// An epilogue that stores residual + product, in 16 bits. The product is rounded first, as it is where it is a tensor.
template <class T, int COLUMNS> struct StoreSum : EpilogueBase {
    static constexpr int WIDTH = 64, SLABS = COLUMNS / WIDTH, INPUTS = SLABS;

    struct Arguments {
        Output out, residual;
    };

    const Arguments& x;

    static INLINE constexpr int results(int) { return SLABS; }

    static INLINE Destination source(const Arguments& x, const Strip& strip, int slab) {
        return {x.residual, 0, strip.column + slab * WIDTH};
    }

    static INLINE Destination destination(const Arguments& x, const Strip& strip, int, int slab) {
        return {x.out, 0, strip.column + slab * WIDTH};
    }

    INLINE void begin(const Strip&) {}

    INLINE void stage(const Strip&, const float* total, int) const {
        UNROLL for (int slab = 0; slab < SLABS; slab++) {
            const Slabs one{slabs.base + slab * SLAB_BYTES};
            u32 pairs[16];
            float sums[32];
            UNROLL for (int i = 0; i < 16; i++) pairs[i] = load_shared<u32>(one.pair_address<T>(0, i % 2, i / 2));
            UNROLL for (int i = 0; i < 16; i++) {
                const float2 old = unpack<T>(pairs[i]);
                const float2 product = round_to<T>(total[32 * slab + 2 * i], total[32 * slab + 2 * i + 1]);
                sums[2 * i] = old.x + product.x, sums[2 * i + 1] = old.y + product.y;
            }
            __syncwarp();
            one.put<T, 1>(sums);
        }
    }
};

// Copies up to three small matrices, such as biases and scales, between any float types and strides.
struct CopyParts {
    struct Part {
        Floats from, to;
        int rows, columns;
    };

    struct Arguments {
        Part parts[3];
    };

    static INLINE void run(const Arguments& x) {
        follow_previous_kernel();
        const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
        UNROLL for (const Part& part : x.parts) {
            if (index >= i64(part.rows) * part.columns) continue;
            const u32 row = u32(index) / part.columns, column = u32(index) % part.columns;
            part.to.set(row, column, part.from.get(row, column));
        }
    }
};

// Sets a small matrix to zero but for up to four parts, which are other matrices times their factors. Unless it
// `clears`, it leaves the rest as it is.
struct PlaceParts {
    struct Part {
        Floats from;
        int row, column, rows, columns;
        float factor;
    };

    struct Arguments {
        Part parts[4];
        Floats to;
        int rows, columns, clears;
    };

    static INLINE void run(const Arguments& x) {
        follow_previous_kernel();
        const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
        if (index >= i64(x.rows) * x.columns) return;
        const int row = index / x.columns, column = index % x.columns;
        float value = 0;
        bool writes = x.clears;
        UNROLL for (const Part& part : x.parts) {
            const u32 i = row - part.row, j = column - part.column;
            if (i < u32(part.rows) && j < u32(part.columns)) value = part.from.get(i, j) * part.factor, writes = true;
        }
        if (writes) x.to.set(row, column, value);
    }
};
