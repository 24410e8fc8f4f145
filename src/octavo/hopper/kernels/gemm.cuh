// The GEMM: out = epilogue(A B^T) for E4M3 operands with block scales. It is persistent, in clusters of two CTAs.
//
//   warps 0-7  math: two warpgroups of 64 rows each, which run the mainloop and then the epilogue
//   warp 8     loads operands, by TMA
//   warp 9     loads their scales
//   warp 10    loads the bias
//   warp 11    in the cluster's first CTA, schedules tiles for both
//
// Shared memory: the stages' operands | each math warp's slabs | the stages' scales | tile queue | bias | barriers.
//
// The lanes of a warp go round every loop together, and meet again before its end. Unless the compiler can see that,
// it keeps MMA descriptors out of the uniform registers, which slows the mainloop.
#pragma once
#include "bias.cuh"
#include "mainloop.cuh"
#include "swiglu.cuh"

template <class Scheduler, class Loader, class Epilogue, bool BIAS, bool FAST> struct Gemm {
    static constexpr int MATH_WARPS = 8;
    static constexpr u32 SLABS_AT = Loader::OPERAND_BYTES, SCALES_AT = SLABS_AT + MATH_WARPS * Epilogue::SLABS * SLAB_BYTES;
    static constexpr u32 QUEUE_AT = SCALES_AT + Loader::SMALL_BYTES, BIAS_AT = QUEUE_AT + TileQueue::BYTES;
    static constexpr u32 BARRIERS_AT = BIAS_AT + (BIAS ? Bias<Loader>::BYTES : 0), SHARED_BYTES = BARRIERS_AT + 8 * MATH_WARPS;

    struct Arguments {
        typename Loader::Arguments operands;
        typename Epilogue::Arguments epilogue;
        Floats bias;
        Work work;
    };

    static INLINE void run(const Arguments& x) {
        const u32 shared = dynamic_shared();
        const int warp = __shfl_sync(ALL_LANES, int(threadIdx.x / 32), 0);
        Loader loader{x.operands, shared, shared + SCALES_AT};
        TileQueue queue{shared + QUEUE_AT};
        Bias<Loader> bias{x.bias, shared + BIAS_AT};
        if (threadIdx.x == 0) {
            loader.init(MATH_WARPS);
            queue.init(MATH_WARPS + 2 + BIAS);
            if constexpr (BIAS) bias.init(MATH_WARPS);
            UNROLL for (int i = 0; i < MATH_WARPS; i++) barrier_init(shared + BARRIERS_AT + 8 * i, 1);
            publish_barriers();
        } else if (threadIdx.x == 32) {
            prefetch_map(x.operands.a.map);
            prefetch_map(x.operands.b.map);
        }
        __syncwarp();
        sync_cluster();
        follow_previous_kernel();

        if (warp >= MATH_WARPS) {
            give_registers<40>();
            Tile tile;
            if (warp == 8) {
                while (queue.pop(tile)) loader.load_operands(tile);
            } else if (warp == 9) {
                while (queue.pop(tile)) loader.load_scales(tile);
                wait_for_words();
            } else if (warp == 10) {
                if constexpr (BIAS)
                    while (queue.pop(tile)) bias.load(tile, x.operands.b.rows);
            } else if (blockIdx.x % 2 == 0) {
                queue.feed<Scheduler>(x.work);
            }
        } else {
            take_registers<232>();
            const Slabs slabs{shared + SLABS_AT + warp * Epilogue::SLABS * SLAB_BYTES};
            Epilogue epilogue{{slabs, shared + BARRIERS_AT + 8 * warp}, x.epilogue};
            compute(warp, queue, loader, bias, epilogue);
        }
        // Each CTA arrives on the other's barriers, so neither may end first.
        __syncwarp();
        sync_cluster();
    }

    static INLINE void compute(int warp, TileQueue& queue, Loader& loader, Bias<Loader>& bias, Epilogue& epilogue) {
        Mainloop<Loader, FAST> mainloop{loader, warp / 4, int(warp * SLAB_ROWS + threadIdx.x % 32 / 4)};
        Strip staged = {};
        int sent = Epilogue::RESULTS;
        const auto send_until = [&](int count) {
            ROLLED for (; sent < count; sent++) {
                epilogue.send(staged, sent);
                epilogue.slabs.commit();
                __syncwarp();
            }
        };
        for (Tile tile; queue.pop(tile);) {
            const int rows = tile.flags & Tile::IDLE ? 0 : tile.rows, first = warp * SLAB_ROWS;
            const Strip strip = {tile.group, tile.out_row + first, min(rows - first, SLAB_ROWS), tile.column};
            const bool tail = tile.flags & Tile::TAIL;
            float total[Loader::COLUMNS / 2] = {};
            epilogue.begin(strip);
            // Sent all at once, the last tile's results would hold up this one's operands. So one slab goes at each step.
            constexpr int PACE = 1, STEPS = Epilogue::RESULTS * PACE + 2 * Epilogue::FETCHES;
            const int last_step = min(STEPS, tile.k_blocks) - 1;
            mainloop.run(total, tile, rows > warp / 4 * 64, STEPS, [&](int k) {
                send_until(k == last_step ? Epilogue::RESULTS : min((k + 1 + warp % PACE) / PACE, Epilogue::RESULTS));
                if constexpr (Epilogue::FETCHES)
                    if (k == last_step && strip.rows > 0) epilogue.fetch(strip);
            });
            send_until(Epilogue::RESULTS);
            if (!tail) epilogue.scale(total);
            // The tail's row weights may hold anything.
            if constexpr (BIAS) bias.add(total, tail ? 0 : epilogue.bias_weight(0), tail ? 0 : epilogue.bias_weight(1));
            if (strip.rows > 0) {
                epilogue.stage(strip, total);
                epilogue.slabs.publish();
                staged = strip, sent = 0;
            }
            __syncwarp();
        }
        send_until(Epilogue::RESULTS);
        if (elected()) wait_boxes_written();
    }
};
