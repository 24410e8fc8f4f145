// The scalar types of all kernels. NVRTC has no standard headers, so none is included.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct bf16 { u16 bits; };
struct f16 { u16 bits; };
using f32 = float;
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };

// An operand of 16-bit elements whose reduced axis is the strided one.
template <class T> struct MnMajor { T value; };
template <class T> struct Stored { using Element = T; static constexpr bool MN_MAJOR = false; };
template <class T> struct Stored<MnMajor<T>> { using Element = T; static constexpr bool MN_MAJOR = true; };

struct alignas(64) TensorMap { u64 opaque[16]; };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <bool FIRST, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::Type;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// Rows per block of a group, elements per scale, and bytes per step along K.
constexpr int BLOCK = 128;
constexpr u32 ALL_LANES = ~0u;

// How many lanes arrive on a barrier for their warp. One is enough, but racecheck then sees the others as unordered.
#ifndef VOICES
#define VOICES 1
#endif

INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
