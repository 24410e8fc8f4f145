// Replaces the kernels' ptx.cuh, which says what each function means. The runtime has the definitions.
#pragma once
#include "builtins.hpp"

namespace emulator {
void set_registers(int count, bool more, Site);
void wait_boxes_read(u32 pending, Site);
void read_shared(u32 address, void* to, u32 bytes, Site);
void write_shared(u32 address, const void* from, u32 bytes, Site);
void mma(int n, float* d, u32 a, u32 b, bool keep, Site);
u32 to_bf16(float), to_f16(float), to_e4m3(float);
float from_f16(u16), from_e4m3(u8);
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
bool barrier_test(u32 barrier, u32 parity, CALLER);
void barrier_arrive(u32 barrier, CALLER);
void barrier_expect(u32 barrier, u32 bytes, CALLER);
u32 in_cta(u32 address, u32 rank, CALLER);
void remote_arrive(u32 barrier, CALLER);
void remote_expect(u32 barrier, u32 bytes, CALLER);
void remote_store(u32 to, int4 v, u32 barrier, CALLER);

void copy_word(u32 to, const float* from, CALLER);
void arrive_after_words(u32 barrier, CALLER);
void wait_for_words();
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
void store_matrices(u32 address, const u32 (&v)[4], CALLER);

void mma_begin(CALLER);
void mma_commit();
void mma_wait(CALLER);
template <int COUNT> inline void pin(float*) {}

template <int N> inline void mma(float* d, u32 a, u32 b, bool keep, CALLER) {
    static_assert(N == 64 || N == 128 || N == 256);
    emulator::mma(N, d, a, b, keep, site);
}

template <class T> inline u32 pack(float low, float high) {
    if constexpr (same<T, bf16>) return emulator::to_bf16(low) | emulator::to_bf16(high) << 16;
    else return emulator::to_f16(low) | emulator::to_f16(high) << 16;
}

template <class T> inline float2 unpack(u32 pair) {
    if constexpr (same<T, bf16>) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
    else return {emulator::from_f16(pair), emulator::from_f16(pair >> 16)};
}

u16 pack_e4m3(float low, float high);
u32 pack_e4m3(float a, float b, float c, float d);
float2 unpack_e4m3(u16 pair);
float max_or_nan(float a, float b);

// Magnitudes order as integers, with NaN on top.
template <class T> inline u32 larger_magnitudes(u32 a, u32 b) {
    return max(a & 0x7FFF, b & 0x7FFF) | max(a & 0x7FFF0000, b & 0x7FFF0000) | ((a ^ b) & 0x80008000);
}

float fast_exp2(float x);
float fast_reciprocal(float x);
inline float fast_divide(float a, float b) { return a / b; }
