// The schedule of a product whose operands are in FP8 (fp8.cuh), with a column for each term.
//
// A step takes 128 terms. It has a scale for each row of the left operand, and one for each half
// of the tile's columns. A::CODED left operands are in FP8, and perhaps one more has 16 bits, such
// as LoRA's. Box copies move the codes as pairs, so they are those of `Dense`.
#include "fp8.cuh"
#include "product_dense.cuh"

// The function of a step that reads these rows of scales, from the step `start` on.
DEVICE auto scales_from(int start, const float* upper, const float* lower, const float* first, const float* second) {
  upper += start, lower += start, first += start, second += start;
  return [=](int step) { return StepScales{{upper[step], lower[step]}, {first[step], second[step]}}; };
}

template <class Scales>
DEVICE const float* row_or_last(const Scales& scales, int row) {
  return scales.at(smaller(row, int(scales.shape[0]) - 1));
}

template <class A, class Whole = Halving<A>>
struct Scaled : Whole {
  static_assert(A::JOIN != SIDE_BY_SIDE && !A::FLIP_LEFT && !A::FLIP_RIGHT, "FP8 has one layout");
  using Whole::Whole;

  // For each left operand it calls add(its type, its steps, scales), where scales(step) gives those
  // of the tile's `row` and row + 8, and of its two halves.
  template <class Add>
  DEVICE void each_operand(const Job& job, int row, Add add) const {
    constexpr bool TWO = A::JOIN == PAIRED;
    const A& a = this->a;
    int left = job.steps;
    _Pragma("unroll 1") for (int part = 0; part < A::CODED; ++part) {
      const auto& own = a.left_scales[part];
      const int half = job.column / FP8_BLOCK, steps = smaller(int(own.shape[1]), left);
      add(e4m3{}, steps,
          scales_from(job.first_step, row_or_last(own, job.row + row), row_or_last(own, job.row + row + 8),
                      row_or_last(a.right_scales[part], half), row_or_last(a.right_scales[part + TWO], half + !TWO)));
      left -= steps;
    }
    if constexpr (TWO ? A::TAIL : A::PARTS > A::CODED)
      add(typename A::T{}, left, [](int) { return StepScales{{1.0f, 1.0f}, {1.0f, 1.0f}}; });
  }
};

template <class A> constexpr bool HAS_SCALES<Scaled<A>> = true;
