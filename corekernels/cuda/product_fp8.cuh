// The schedule of a product whose operands are in FP8 (fp8.cuh), with a column for each term.
//
// A step takes 128 terms. It has a scale for each row of the left operand, and one for each half
// of the tile's columns. The operands are CHAINED: A::CODED pairs in FP8, and perhaps one more in
// 16 bits, such as LoRA's factors.
#include "fp8.cuh"
#include "product_dense.cuh"

template <class A>
struct Scaled : Dense<A> {
  static_assert(A::JOIN == CHAINED && !A::FLIP_LEFT && !A::FLIP_RIGHT, "FP8 has one layout");
  using Dense<A>::Dense;

  template <class Stage>
  DEVICE void load(const Job& job, int step, Stage& to, Barrier& full) const {
    const A& a = this->a;
    int part = 0;
    while (step >= a.sizes[part]) step -= a.sizes[part++];
    const int term = step * (part < A::CODED ? FP8_BLOCK : TERMS), own = blockIdx.x % 2 * FP8_BLOCK;
    load_box(to.left.at(0, 0), a.left[part], full, job.row, term);
    load_box_for_pair(to.right.at(own, 0), a.right[part], full, job.column + own, term);
  }

  // Calls add(the operands' type, the scales of `row` and of row + 8, those of the two halves)
  // for each step.
  template <class Add>
  DEVICE void each_step(const Job& job, int row, Add add) const {
    const A& a = this->a;
    _Pragma("unroll 1") for (int part = 0; part < A::CODED; ++part) {
      const auto line = [](const auto& scales, int at) {
        return scales.at(smaller(at, int(scales.shape[0]) - 1));
      };
      const int half = job.column / FP8_BLOCK, steps = a.sizes[part];
      const float *upper = line(a.left_scales[part], row), *lower = line(a.left_scales[part], row + 8);
      const float *first = line(a.right_scales[part], half), *second = line(a.right_scales[part], half + 1);
      _Pragma("unroll 1") for (int step = 0; step < steps; ++step)
        add(e4m3{}, StepScales{{upper[step], lower[step]}, {first[step], second[step]}});
    }
    if constexpr (A::PARTS > A::CODED)
      for (int step = 0; step < int(a.sizes[A::CODED]); ++step)
        add(typename A::T{}, StepScales{{1.0f, 1.0f}, {1.0f, 1.0f}});
  }
};

template <class A> constexpr bool HAS_SCALES<Scaled<A>> = true;
