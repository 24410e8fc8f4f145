// The scale rule, and access to arrays of floats.
#pragma once
#include "ptx.cuh"
#include "ptx_numbers.cuh"

struct Scale { float value, inverse; };

// The smallest power of two, from 2^-126 up, that brings amax within E4M3's 448.
// Zero gives 1; infinity and NaN give NaN.
INLINE Scale scale_for(float amax) {
    const u32 bits = __float_as_uint(amax), nan = 0x7FC00000;
    // 448 is 1.75 * 2^8, so the sum carries into the exponent just when the mantissa is above 1.75.
    const u32 power = bits ? max((bits + 0x1FFFFF) & 0x7F800000, 9u << 23) - (8u << 23) : 127u << 23;
    const bool finite = bits < 0x7F800000;
    return {__uint_as_float(finite ? power : nan), __uint_as_float(finite ? (254u << 23) - power : nan)};
}

// The factor that takes amax to the largest value of E. Zero gives 1; infinity and NaN give NaN.
template <class E> INLINE float stretch(float amax) {
    return amax == 0 ? 1 : fminf((same<E, e5m2> ? 57344 : 448) / amax, 0x1.fffffep127f) + amax * 0;
}

template <class E> INLINE u32 pack_fp8(const float* v) {
    return same<E, e5m2> ? pack_e5m2(v[0], v[1], v[2], v[3]) : pack_e4m3(v[0], v[1], v[2], v[3]);
}

INLINE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-1.442695041f * x)); }

INLINE float pick(float2 pair, int index) { return index ? pair.y : pair.x; }

template <class T> INLINE float widen(T value) {
    if constexpr (same<T, f32>) return value;
    else return unpack<T>(value.bits).x;
}

template <class T> INLINE T narrow(float value) {
    if constexpr (same<T, f32>) return value;
    else return {u16(pack<T>(value, 0))};
}

template <class T> INLINE float2 round_to(float low, float high) {
    if constexpr (same<T, f32>) return {low, high};
    else return unpack<T>(pack<T>(low, high));
}

// A small strided matrix, such as a bias, whose type is a run-time value so that it does not multiply the kernels.
struct Floats {
    enum : i64 { BF16, F16, F32 };
    void* data;
    i64 type, row_stride, column_stride;

    INLINE float get(i64 row, i64 column) const {
        const i64 at = row * row_stride + column * column_stride;
        if (type == F32) return static_cast<const f32*>(data)[at];
        const u16 bits = static_cast<const u16*>(data)[at];
        return type == BF16 ? widen(bf16{bits}) : widen(f16{bits});
    }

    INLINE void set(i64 row, i64 column, float value) const {
        const i64 at = row * row_stride + column * column_stride;
        if (type == F32) static_cast<f32*>(data)[at] = value;
        else static_cast<u16*>(data)[at] = type == BF16 ? narrow<bf16>(value).bits : narrow<f16>(value).bits;
    }
};

struct Integers {
    const void* data;
    i64 bytes, row_stride, column_stride;

    INLINE i64 get(i64 row, i64 column) const {
        const i64 at = row * row_stride + column * column_stride;
        return bytes == 8 ? static_cast<const i64*>(data)[at] : static_cast<const int*>(data)[at];
    }
};
