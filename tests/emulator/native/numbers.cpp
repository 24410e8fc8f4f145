// Conversions and arithmetic.
#include "machine.hpp"

namespace emulator {
namespace {

constexpr u32 CANONICAL_NAN = 0x7FFFFFFF;

// The magnitude's code, to nearest even, in a format whose exponent has no upper limit.
template <int MANTISSA, int BIAS> u32 narrow(float value) {
    constexpr int DROPPED = 23 - MANTISSA;
    const u32 magnitude = bits<u32>(value) & 0x7FFFFFFF;
    if constexpr (BIAS < 127)
        if (magnitude < (128 - BIAS) << 23) return std::lrint(std::fabs(value) * (1 << (BIAS - 1 + MANTISSA)));
    const u32 rebiased = magnitude - ((127 - BIAS) << 23);
    return (rebiased + (1 << (DROPPED - 1)) - 1 + (rebiased >> DROPPED & 1)) >> DROPPED;
}

template <int MANTISSA, int BIAS> float widen(u32 magnitude, bool negative) {
    const float value = magnitude >> MANTISSA ? bits<float>((magnitude << (23 - MANTISSA)) + ((127 - BIAS) << 23))
                                              : float(magnitude) / (1 << (BIAS - 1 + MANTISSA));
    return negative ? -value : value;
}

float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.f, x) : x; }

}  // namespace

u32 to_bf16(float v) { return std::isnan(v) ? 0x7FFF : std::signbit(v) << 15 | narrow<7, 127>(v); }
u32 to_f16(float v) { return std::isnan(v) ? 0x7FFF : std::signbit(v) << 15 | min(narrow<10, 15>(v), 0x7C00); }
u32 to_e4m3(float v) { return std::isnan(v) ? 0x7F : std::signbit(v) << 7 | min(narrow<3, 7>(v), 0x7E); }

float from_f16(u16 code) {
    const u32 magnitude = code & 0x7FFF;
    if (magnitude == 0x7C00) return code >> 15 ? -INFINITY : INFINITY;
    return magnitude > 0x7C00 ? bits<float>(CANONICAL_NAN) : widen<10, 15>(magnitude, code >> 15);
}

float from_e4m3(u8 code) {
    return (code & 0x7F) == 0x7F ? bits<float>(CANONICAL_NAN) : widen<3, 7>(code & 0x7F, code >> 7);
}

}  // namespace emulator

using namespace emulator;

u16 pack_e4m3(float low, float high) { return to_e4m3(low) | to_e4m3(high) << 8; }
u32 pack_e4m3(float a, float b, float c, float d) { return pack_e4m3(a, b) | u32(pack_e4m3(c, d)) << 16; }

u32 pack_e5m2(float a, float b, float c, float d) {
    const auto code = [](float v) {
        return std::isnan(v) ? 0x7F : std::signbit(v) << 7 | min(emulator::narrow<2, 15>(v), 0x7B);
    };
    return code(a) | code(b) << 8 | code(c) << 16 | code(d) << 24;
}

float2 unpack_e4m3(u16 pair) { return {from_e4m3(pair), from_e4m3(pair >> 8)}; }

float max_or_nan(float a, float b) {
    if (std::isnan(a) || std::isnan(b)) return bits<float>(CANONICAL_NAN);
    return a > b || (a == b && std::signbit(b)) ? a : b;
}

float fast_exp2(float x) { return flushed(std::exp2(flushed(x))); }
float fast_reciprocal(float x) { return flushed(1 / flushed(x)); }

u32 __byte_perm(u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; i++) result |= u32((u64(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
    return result;
}
