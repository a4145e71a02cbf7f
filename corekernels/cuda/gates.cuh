// The activations of gated MLPs. Each gives its value and slope at x.
#include "numbers.cuh"

struct Activated { float value, slope; };

struct Silu {
  static DEVICE Activated at(float x) {
    const float s = sigmoid(x), value = x * s;
    return {value, fmaf(value, 1.0f - s, s)};
  }
};

// x/2 (1 + tanh u) is x sigmoid(2u), which needs no tanh and does not cancel for negative x.
struct GeluTanh {
  static DEVICE Activated at(float x) {
    constexpr float LINEAR = 2 * 0.7978845608028654f, CUBIC = LINEAR * 0.044715f;
    const float square = fminf(x * x, 1e4f);  // far past saturation; keeps the slope finite
    const float exponent = x * fmaf(square, -LOG2_E * CUBIC, -LOG2_E * LINEAR);
    const float s = fast_reciprocal(1.0f + fast_exp2(exponent)), value = x * s;
    return {value, fmaf(value * (1.0f - s), fmaf(square, 3 * CUBIC, LINEAR), s)};
  }
};
