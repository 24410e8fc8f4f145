// The PTX of launches, barriers and copies, one function each. Only files named ptx*.cuh hold assembly, so the tests
// can run the kernels on a CPU by replacing those. A `u32` address is an offset into the CTA's shared memory.
#pragma once
#include "types.cuh"

// Launch

INLINE u32 dynamic_shared() {
    extern __shared__ __align__(1024) char memory[];
    return __cvta_generic_to_shared(memory);
}

// A kernel may start while the one before it drains, so it calls this before it touches global memory.
INLINE void follow_previous_kernel() {
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

// True in the same one lane on every call by a whole warp, and the compiler knows that it is only one.
INLINE bool elected() {
    u32 chosen;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
    return chosen;
}

// The assembler moves no instruction across this one, which otherwise only counts for a profiler.
INLINE void hold_order() { asm volatile("pmevent 1;" ::: "memory"); }

INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

template <int COUNT> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Barriers in shared memory

INLINE void barrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INLINE void barrier_wait(u32 barrier, u32 parity) {
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"
                 ::"r"(barrier), "r"(parity) : "memory");
}

INLINE void barrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and makes the phase wait for `bytes` of asynchronous copies.
INLINE void barrier_expect(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// The address of the same place in another CTA of the cluster, for the `remote_` functions.
INLINE u32 in_cta(u32 address, u32 rank) {
    u32 remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
    return remote;
}

INLINE void remote_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

INLINE void remote_expect(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Counts as 16 bytes at the barrier.
INLINE void remote_store(u32 to, int4 v, u32 barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
                 ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(barrier) : "memory");
}

// Asynchronous copies

INLINE void copy_word(u32 to, const float* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// One arrival, made when this thread's earlier `copy_word`s have landed.
INLINE void arrive_after_words(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

INLINE void wait_for_words() { asm volatile("cp.async.wait_all;" ::: "memory"); }

INLINE void prefetch_line(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// A map in global memory is published by the threads that wrote it, and acquired by each CTA that uses it.
INLINE void publish_maps() { asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory"); }

INLINE void acquire_map(const TensorMap& map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&map) : "memory");
}

#define LOAD_BOX "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define BOX " [%0], [%1, {%2, %3, %4}], [%5]"
#define BOX_OPERANDS "r"(to), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier)
#define FIRST_TO_GO "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "

// Tensor maps have three axes, and boxes that are 128 swizzled bytes wide and one deep.
// A STREAMED box is the first to make way in L2.
template <bool STREAMED> INLINE void load_box(u32 to, const TensorMap& map, int x, int y, int z, u32 barrier) {
    if constexpr (STREAMED)
        asm volatile(FIRST_TO_GO LOAD_BOX ".L2::cache_hint" BOX ", policy;}" ::BOX_OPERANDS : "memory");
    else asm volatile(LOAD_BOX BOX ";" ::BOX_OPERANDS : "memory");
}

// Lands at the same address, and counts at the same barrier, in both CTAs of the cluster.
INLINE void multicast_box(u32 to, const TensorMap& map, int x, int y, int z, u32 barrier) {
    asm volatile(LOAD_BOX ".multicast::cluster" BOX ", %6;" ::BOX_OPERANDS, "h"(u16(3)) : "memory");
}

INLINE void prefetch_box(const TensorMap& map, int x, int y, int z) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
                 ::"l"(&map), "r"(x), "r"(y), "r"(z) : "memory");
}

INLINE void store_box(const TensorMap& map, int x, int y, int z, u32 from) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                 ::"l"(&map), "r"(x), "r"(y), "r"(z), "r"(from) : "memory");
}

INLINE void add_box(const TensorMap& map, int x, int y, int z, u32 from) {
    asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], [%4];"
                 ::"l"(&map), "r"(x), "r"(y), "r"(z), "r"(from) : "memory");
}

INLINE void commit_boxes() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns when all but this thread's last PENDING commits have left shared memory.
template <int PENDING> INLINE void wait_boxes_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

INLINE void wait_boxes_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders this thread's ordinary accesses to shared memory before those of the copy engine.
INLINE void fence_for_boxes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Shared memory

template <class T> INLINE T load_shared(u32 address) {
    T value;
    u32* w = reinterpret_cast<u32*>(&value);
    if constexpr (sizeof(T) == 16)
        asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(address) : "memory");
    else if constexpr (sizeof(T) == 8)
        asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "r"(address) : "memory");
    else if constexpr (sizeof(T) == 4)
        asm volatile("ld.shared.b32 %0, [%1];" : "=r"(w[0]) : "r"(address) : "memory");
    else
        asm volatile("ld.shared.b16 %0, [%1];" : "=h"(reinterpret_cast<u16&>(value)) : "r"(address) : "memory");
    return value;
}

INLINE void store_shared(u32 address, u16 v) {
    asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(v) : "memory");
}

INLINE void store_shared(u32 address, float v) {
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(v) : "memory");
}

INLINE void store_shared(u32 address, float2 v) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(v.x), "f"(v.y) : "memory");
}

INLINE void store_shared(u32 address, uint4 v) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

// Four 8x8 matrices of 16-bit values; lane i gives the address of row i % 8 of matrix i / 8.
INLINE void store_matrices(u32 address, const u32 (&v)[4]) {
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]) : "memory");
}

// The same, with each matrix transposed: lane i gives the address that column i % 8 of matrix i / 8 is written at.
INLINE void store_matrices_transposed(u32 address, const u32 (&v)[4]) {
    asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]) : "memory");
}
