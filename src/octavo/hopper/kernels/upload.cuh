// Brings a table from the host in a kernel's arguments, which a graph keeps, and which need no synchronisation.
#pragma once
#include "ptx.cuh"

template <int VECTORS> struct Upload {
    struct Arguments {
        uint4* to;
        i64 count;
        uint4 vectors[VECTORS];
    };

    static INLINE void run(const Arguments& x) {
        const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
        const uint4 vector = x.vectors[min(index, u32(VECTORS - 1))];
        follow_previous_kernel();
        if (index < x.count) x.to[index] = vector;
        publish_maps();
    }
};
