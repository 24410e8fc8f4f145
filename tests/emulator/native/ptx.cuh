// Replaces the kernels' ptx.cuh, which says what each function means. The runtime has the definitions.
#pragma once
#include "builtins.hpp"

namespace emulator {
void set_registers(int count, bool more, Site);
void wait_boxes_read(u32 pending, Site);
void read_shared(u32 address, void* to, u32 bytes, Site);
void write_shared(u32 address, const void* from, u32 bytes, Site);
}  // namespace emulator

u32 dynamic_shared();
void follow_previous_kernel();
inline void hold_order() {}
inline bool elected() { return threadIdx.x % 32 == 0; }
void sync_cluster(CALLER);

template <int COUNT> inline void take_registers(CALLER) { emulator::set_registers(COUNT, true, site); }
template <int COUNT> inline void give_registers(CALLER) { emulator::set_registers(COUNT, false, site); }

void barrier_init(u32 barrier, u32 arrivals, CALLER);
inline void publish_barriers() {}
void barrier_wait(u32 barrier, u32 parity, CALLER);
void barrier_arrive(u32 barrier, CALLER);
void barrier_expect(u32 barrier, u32 bytes, CALLER);
u32 in_cta(u32 address, u32 rank, CALLER);
void remote_arrive(u32 barrier, CALLER);
void remote_expect(u32 barrier, u32 bytes, CALLER);
void remote_store(u32 to, int4 v, u32 barrier, CALLER);

void copy_word(u32 to, const float* from, CALLER);
void arrive_after_words(u32 barrier, CALLER);
void wait_for_words();
inline void publish_maps() {}
void acquire_map(const TensorMap& map, CALLER);
inline void prefetch_line(const void*) {}
inline void prefetch_map(const TensorMap&) {}
void load_box(u32 to, const TensorMap& map, int x, int y, int z, u32 barrier, CALLER);
template <bool> inline void load_box(u32 to, const TensorMap& map, int x, int y, int z, u32 barrier, CALLER) {
    load_box(to, map, x, y, z, barrier, site);
}
void multicast_box(u32 to, const TensorMap& map, int x, int y, int z, u32 barrier, CALLER);
inline void prefetch_box(const TensorMap&, int, int, int) {}
void store_box(const TensorMap& map, int x, int y, int z, u32 from, CALLER);
void add_box(const TensorMap& map, int x, int y, int z, u32 from, CALLER);
void commit_boxes();
template <int PENDING> inline void wait_boxes_read(CALLER) { emulator::wait_boxes_read(PENDING, site); }
void wait_boxes_written(CALLER);
void fence_for_boxes();

template <class T> inline T load_shared(u32 address, CALLER) {
    static_assert(sizeof(T) == 16 || sizeof(T) == 8 || sizeof(T) == 4 || sizeof(T) == 2);
    T value;
    emulator::read_shared(address, &value, sizeof value, site);
    return value;
}

inline void store_shared(u32 address, u16 v, CALLER) { emulator::write_shared(address, &v, sizeof v, site); }
inline void store_shared(u32 address, float v, CALLER) { emulator::write_shared(address, &v, sizeof v, site); }
inline void store_shared(u32 address, float2 v, CALLER) { emulator::write_shared(address, &v, sizeof v, site); }
inline void store_shared(u32 address, uint4 v, CALLER) { emulator::write_shared(address, &v, sizeof v, site); }
void store_matrices(u32 address, const u32 (&v)[4], CALLER);
void store_matrices_transposed(u32 address, const u32 (&v)[4], CALLER);
