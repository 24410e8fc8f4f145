// The GEMM: out = epilogue(A B^T) for FP8 or 16-bit operands. It is persistent, in clusters of two CTAs.
//
//   warps 0-7  math: two warpgroups of 64 rows each, which run the mainloop and then the epilogue
//   warp 8     loads operands, by TMA
//   warp 9     loads their scales
//   warp 10    the storer: loads what the epilogue needs, and stores its results
//   warp 11    in the cluster's first CTA, schedules tiles for both
//
// Shared memory: the stages' operands | each warpgroup's slabs | the stages' scales | whole-axis scales |
// tile queue | chores | bias.
//
// The lanes of a warp go round every loop together, and meet again before its end. Unless the compiler can see that,
// it keeps MMA descriptors out of the uniform registers, which slows the mainloop.
#pragma once
#include "mainloop.cuh"
#include "whole_axis.cuh"
#include "storer.cuh"
#include "swiglu.cuh"

template <class Scheduler, class Loader, class Epilogue, bool BIAS, bool FAST> struct Gemm {
    using Storer = ::Storer<Loader, Epilogue, BIAS>;
    using Work = typename Scheduler::Work;
    using Factors = WholeAxisScales<Loader>;
    using Chores = ::Chores<Work, Loader>;
    using TileQueue = ::TileQueue<Work::CHORES ? 4 : 2>;
    static constexpr int MATH_WARPS = 8;
    static constexpr u32 SLABS_AT = Loader::OPERAND_BYTES, SCALES_AT = SLABS_AT + 2 * Storer::WARPGROUP_BYTES;
    static constexpr u32 FACTORS_AT = SCALES_AT + Loader::SMALL_BYTES, QUEUE_AT = FACTORS_AT + Factors::BYTES;
    static constexpr u32 CHORES_AT = QUEUE_AT + TileQueue::BYTES;
    static constexpr u32 BIAS_AT = CHORES_AT + Chores::BYTES, SHARED_BYTES = BIAS_AT + Storer::SMALL_BYTES;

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
        Factors factors{x.operands, shared + FACTORS_AT};
        TileQueue queue{shared + QUEUE_AT};
        Chores chores{x.work, shared + CHORES_AT};
        const Storer storer{x.epilogue, x.bias, shared + SLABS_AT, shared + BIAS_AT};
        if (threadIdx.x == 0) {
            loader.init(MATH_WARPS);
            factors.init(MATH_WARPS);
            queue.init(MATH_WARPS + 3);
            storer.init();
            if constexpr (Work::CHORES) chores.init(MATH_WARPS);
            publish_barriers();
        } else if (threadIdx.x == 32) {
            prefetch_map(x.operands.a.map);
            prefetch_map(x.operands.b.map);
        }
        __syncwarp();
        sync_cluster();
        if (Work::FLAGGED || x.work.leaves_sms) follow_and_hold_next_kernel();
        else follow_previous_kernel();
        acquire_maps(x.operands.members, x.work.groups.count);
        acquire_maps(Epilogue::members(x.epilogue), x.work.groups.count);

        if (warp >= MATH_WARPS) {
            give_registers<40>();
            Gate<Work> gate{x.work};
            if (warp == 8) {
                for (Tile tile; queue.pop(tile);) {
                    if constexpr (Work::CHORES)
                        if (chores.load_operands(loader, tile)) continue;
                    gate.pass(tile);
                    loader.load_operands(tile);
                }
            } else if (warp == 9) {
                for (Tile tile; queue.pop(tile);) {
                    if constexpr (Work::CHORES)
                        if (chores.load_scales(loader, tile)) continue;
                    gate.pass(tile);
                    // This warp is ahead of the storer, which would otherwise wait for its member of a list.
                    if (const Output* members = Epilogue::members(x.epilogue)) members[tile.group].prefetch();
                    if constexpr (Factors::USED) factors.load(tile);
                    else loader.load_scales(tile);
                }
                wait_for_words();
            } else if (warp == 10) {
                storer.run(queue, x.operands.b.rows, x.work);
            } else if (blockIdx.x % 2 == 0) {
                queue.template feed<Scheduler>(x.work);
            }
        } else {
            take_registers<232>();
            compute(warp, queue, loader, factors, chores, storer);
        }
        // Each CTA arrives on the other's barriers, so neither may end first.
        __syncwarp();
        sync_cluster();
    }

    template <class Member> static INLINE void acquire_maps(const Member* members, int count) {
        if (!members) return;
        ROLLED for (int first = 0; first < count; first += blockDim.x) {
            if (first + threadIdx.x < count) acquire_map(members[first + threadIdx.x].map);
            __syncwarp();
        }
        __syncthreads();
    }

    static INLINE void compute(int warp, TileQueue& queue, Loader& loader, Factors& factors, Chores& chores,
                               const Storer& storer) {
        const int warpgroup = warp / 4;
        Mainloop<Loader, FAST> mainloop{loader, warpgroup, int(warp * WARP_ROWS + threadIdx.x % 32 / 4)};
        Epilogue epilogue{{Slabs{storer.slab(warpgroup, 0) + warp % 4 * WARP_ROWS * 128}}, storer.x};
        Ring<1> slabs = storer.ring(warpgroup);
        for (Tile tile; queue.pop(tile);) {
            if constexpr (Work::CHORES)
                if (chores.compute(loader, tile)) {
                    slabs.wait_full();
                    tell_storer(slabs);
                    continue;
                }
            const Strip strip = Storer::strip_of(tile, warp * WARP_ROWS, WARP_ROWS);
            float total[Loader::COLUMNS / 2] = {};
            epilogue.begin(strip);
            mainloop.run(total, tile, Storer::strip_of(tile, warpgroup * SLAB_ROWS, SLAB_ROWS).rows > 0);
            factors.apply(tile, total, mainloop.row);
            if (!strip.tail) epilogue.scale(strip, total);
            slabs.wait_full();
            // The tail's row weights may hold anything.
            const float2 weights = strip.tail ? float2{} : float2{epilogue.bias_weight(0), epilogue.bias_weight(1)};
            if (storer.has_bias()) storer.add_bias(total, weights);
            hand_over<0>(epilogue, slabs, strip, total, Storer::sends(tile, warpgroup));
        }
    }

    template <int ROUND>
    static INLINE void hand_over(const Epilogue& epilogue, Ring<1>& slabs, const Strip& strip, const float* total,
                                 bool storer_sends) {
        if (strip.rows > 0) {
            epilogue.stage(strip, total, ROUND);
            __syncwarp();
            ROLLED for (int slab = 0; !storer_sends && slab < Epilogue::results(ROUND); slab++) {
                epilogue.write(strip, slab, Epilogue::destination(epilogue.x, strip, ROUND, slab));
                __syncwarp();
            }
        }
        fence_for_boxes();
        tell_storer(slabs);
        if constexpr (ROUND + 1 < Epilogue::ROUNDS) {
            slabs.wait_full();
            hand_over<ROUND + 1>(epilogue, slabs, strip, total, storer_sends);
        }
    }

    static INLINE void tell_storer(Ring<1>& slabs) {
        __syncwarp();
        if (threadIdx.x % 32 < Storer::ARRIVING_LANES) barrier_arrive(slabs.empty());
        __syncwarp();
        slabs.advance();
    }
};
