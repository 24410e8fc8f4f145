// The gated activations that experts fuse. Each is a = f(gate) * up, after any clamps and offset.
// Its derivatives are up * slope() by the gate, and by_up().
#pragma once
#include "numbers.cuh"

struct SiluGate {
    struct Terms {
        float f, up, sig;
        INLINE float slope() const { return sig + fmaf(-f, sig, f); }
        INLINE float by_up() const { return f; }
    };

    INLINE Terms terms(float gate, float up) const {
        const float sig = sigmoid(gate);
        return {gate * sig, up, sig};
    }
};

// f(x) = x * sigmoid(x * (linear + cubic * x^2)), which covers SiLU, quick GELU and GELU's tanh form.
struct SigmoidGate {
    float linear, cubic, limit, offset;

    struct Terms {
        float f, up, sig, steepness;
        bool gate_clamped, up_clamped;
        INLINE float slope() const { return gate_clamped ? 0 : fmaf(fmaf(-f, sig, f), steepness, sig); }
        INLINE float by_up() const { return up_clamped ? 0 : f; }
    };

    INLINE Terms terms(float gate, float up) const {
        // Unlike fminf, a comparison keeps a NaN.
        const bool high = gate > limit, over = up > limit, under = up < -limit;
        gate = high ? limit : gate;
        // The sigmoid is 0 or 1 long before this bound, and an overflow would make the slope NaN.
        const float curve = cubic * fminf(gate * gate, 1e4f), sig = sigmoid(gate * (linear + curve));
        up = over ? limit : under ? -limit : up;
        return {gate * sig, up + offset, sig, fmaf(3, curve, linear), high, over || under};
    }
};
