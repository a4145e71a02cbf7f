// What the grouped products of a mixture of experts share. Each multiplies the slots of a tile
// (see moe_group) with its expert's weights, and is launched twice:
//
//   with `up`   y[position] = GATE(x[token] w^T + bias, x[token] up^T + up_bias)
//   without     y[slot] = x[position] w^T + bias
//
// A position is an index into `order`. Rows of y are aligned, and padded to 8 elements.
#include "gates.cuh"
#include "pack.cuh"

template <class Activation>
struct Times {
  static DEVICE float of(float gate, float up) { return Activation::at(gate).value * up; }
};

// gpt-oss's. The comparisons keep a NaN.
struct ClampedSilu {
  static DEVICE float of(float gate, float up) {
    gate = gate > 7.0f ? 7.0f : gate;
    up = up > 7.0f ? 7.0f : up < -7.0f ? -7.0f : up;
    return (up + 1.0f) * (gate * sigmoid(1.702f * gate));
  }
};

template <class A>
struct Group {
  using T = typename decltype(A::x)::Item;
  static constexpr bool GATED = decltype(A::up)::access != Access::absent;

  int expert, start, count;

  static DEVICE Group of(const A& a, u32 tile) {
    const Words<4> row = reinterpret_cast<const Words<4>*>(a.tiles.data)[tile];
    return {int(row.word[0]), int(row.word[1]), int(row.word[2])};
  }

  static DEVICE const auto& second(const A& a) {
    if constexpr (GATED) return a.up;
    else return a.w;
  }

  DEVICE const T* x_row(const A& a, int i) const {
    if constexpr (GATED) return a.x.row(u32(a.order.data[start + i]) / u32(a.top_k));
    else return a.x.row(start + i);
  }

  DEVICE int y_index(const A& a, int i) const {
    return GATED ? start + i : a.order.data[start + i];
  }

  // An element of y from its products with `w` and `up`.
  DEVICE float finish(const A& a, i64 column, float product, float up) const {
    product = biased(product, a.bias, column);
    if constexpr (GATED) return A::GATE::of(product, biased(up, a.up_bias, column));
    else return product;
  }

  template <class Bias>
  DEVICE float biased(float value, const Bias& bias, i64 column) const {
    if constexpr (Bias::access == Access::absent) return value;
    else return value + to_float(*bias.at(expert, smaller(column, bias.shape[1] - 1)));
  }
};
