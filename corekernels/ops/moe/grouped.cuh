// What the grouped products of a mixture of experts share. Each multiplies the slots of a tile
// (see moe_group) with its expert's weights, as
//
//   with `up`   y = GATE(x w^T + bias, x up^T + up_bias)
//   without     y = x w^T + bias
//
// A slot's rows of x and y are those that FROM and TO say. Rows of y are aligned, and padded to 8
// elements.
#include "gates.cuh"
#include "pack.cuh"

// A POSITION is an index into `order`. PADDED is the same if all tiles were full.
enum { TOKEN, SLOT, POSITION, PADDED };

struct Gated { float value, by_gate, by_up; };

template <class Activation>
struct Times {
  static DEVICE Gated at(float gate, float up) {
    const Activated f = Activation::at(gate);
    return {f.value * up, f.slope * up, f.value};
  }
};

// gpt-oss's. The comparisons keep a NaN.
struct ClampedSilu {
  static DEVICE Gated at(float gate, float up) {
    const float g = gate > 7.0f ? 7.0f : gate, u = (up > 7.0f ? 7.0f : up < -7.0f ? -7.0f : up) + 1.0f;
    const float s = sigmoid(1.702f * g), f = g * s;
    return {u * f, gate > 7.0f ? 0.0f : u * fmaf(1.702f * f, 1.0f - s, s), fabsf(up) > 7.0f ? 0.0f : f};
  }
};

// All the slots of an expert.
struct Run {
  int start, count, padded;

  template <class A>
  static DEVICE Run of(const A& a, int expert) {
    const Words<4> row = reinterpret_cast<const Words<4>*>(a.runs.data)[expert];
    return {int(row.word[0]), int(row.word[1]), int(row.word[2])};
  }
};

template <class A>
struct Group {
  using T = typename decltype(A::x)::Item;
  static constexpr bool GATED = decltype(A::up)::access != Access::absent;

  int expert, start, count, padded;

  static DEVICE Group of(const A& a, u32 tile) {
    const Words<4> row = reinterpret_cast<const Words<4>*>(a.tiles.data)[tile];
    return {int(row.word[0]), int(row.word[1]), int(row.word[2]), int(row.word[3])};
  }

  static DEVICE const auto& second(const A& a) {
    if constexpr (GATED) return a.up;
    else return a.w;
  }

  template <int KIND>
  DEVICE u32 index(const A& a, int i) const {
    if constexpr (KIND == TOKEN) return u32(a.order.data[start + i]) / u32(a.top_k);
    else return KIND == SLOT ? a.order.data[start + i] : (KIND == PADDED ? padded : start) + i;
  }

  DEVICE const T* x_row(const A& a, int i) const { return a.x.row(index<A::FROM>(a, i)); }
  DEVICE int y_index(const A& a, int i) const { return index<A::TO>(a, i); }

  // An element of y from its products with `w` and `up`.
  DEVICE float finish(const A& a, i64 column, float product, float up) const {
    product = biased(product, a.bias, column);
    if constexpr (GATED) return A::GATE::at(product, biased(up, a.up_bias, column)).value;
    else return product;
  }

  template <class Bias>
  DEVICE float biased(float value, const Bias& bias, i64 column) const {
    if constexpr (Bias::access == Access::absent) return value;
    else return value + to_float(*bias.at(expert, smaller(column, bias.shape[1] - 1)));
  }
};
