// Generalised Jensen-Shannon divergence between the softmaxes of two rows of logits.
//
//   Q = softmax(student / T),  P = softmax(teacher / T),  M = beta P + (1 - beta) Q
//   loss     = beta sum(P log(P / M)) + (1 - beta) C,  C = sum(Q log(Q / M))
//   dstudent = (1 - beta) Q (log(Q / M) - C) / T
//
// At beta 1 the loss is C with M = P. At beta 0 it is the other sum with M = Q, and dstudent is
// (Q - P) / T. The kernel takes logarithms to base 2.
//
// Bytes  With B the size of one side's logits: 2B, and B more for the gradient, if both rows fit on
//        chip. Ignored rows are not read.
// Work   Three passes, with 8 exponentials or logarithms for each class in all.
#include "divergence.cuh"

// A row's softmax is exp2((logit - peak) * sharpness) / sum.
struct Softmax {
  float peak, sum;

  DEVICE void raise(float higher, float sharpness) {
    sum *= fast_exp2((peak - higher) * sharpness);
    peak = higher;
  }

  DEVICE void merge(Softmax other, float sharpness) {
    raise(fmaxf(peak, other.peak), sharpness), other.raise(peak, sharpness);
    sum += other.sum;
  }
};

struct Sides { Softmax student, teacher; };

// From these, backward can work on any slice of the classes.
struct RowStatistics {
  float student_peak, student_log_sum, teacher_peak, teacher_log_sum;
  float center;  // C
};

struct Logs { float q, p, log_q, log_p, log_m; };

template <class A>
DEVICE Logs logs_of(const A& a, const RowStatistics& row, float student, float teacher) {
  const float log_q = fmaf(student - row.student_peak, a.sharpness, -row.student_log_sum);
  const float log_p = fmaf(teacher - row.teacher_peak, a.sharpness, -row.teacher_log_sum);
  const float q = fast_exp2(log_q), p = fast_exp2(log_p);
  // The tiny addend keeps the logarithm finite where both probabilities underflow.
  const float mixed = fast_log2(fmaf(a.beta, p, fmaf(a.rest, q, 1e-37f)));
  return {q, p, log_q, log_p, A::FORWARD_KL ? log_q : A::REVERSE_KL ? log_p : mixed};
}

// With LOSS it finds each row's statistics and loss, and otherwise reads the statistics. It writes
// `dstudent`, which may be `student`, if that is present. The rows start at the batch's first_row.
KERNEL(fused_linear_jsd) {
  Row<A> row(a);
  const i64 token = a.first_row + row.index;
  const bool live = row.exists() && is_live(a, token);
  auto student = row.read(a.student, live);
  auto teacher = row.read(a.teacher, live);
  const float on_q = A::FORWARD_KL ? 0.0f : A::REVERSE_KL ? 1.0f : a.rest;
  const float scale = *a.scales.at(SCALE);
  RowStatistics stats{};

  if constexpr (A::LOSS) {
    Sides own{{-FLOAT_MAX, 0.0f}, {-FLOAT_MAX, 0.0f}};
    const auto gather = [&](Softmax& side, auto& logits) {
      float peak = side.peak;
      row.visit([&](float z) { peak = fmaxf(peak, z); }, logits);
      side.raise(peak, a.sharpness);
      row.visit([&](float z) { side.sum += fast_exp2((z - peak) * a.sharpness); }, logits);
    };
    row.sweep([&] {
      gather(own.student, student), gather(own.teacher, teacher);
    }, student, teacher);
    const Sides all = row.reduce(own, [&](Sides one, Sides other) {
      one.student.merge(other.student, a.sharpness), one.teacher.merge(other.teacher, a.sharpness);
      return one;
    });
    stats = {all.student.peak, log2f(all.student.sum), all.teacher.peak, log2f(all.teacher.sum)};

    Sums<2> sums{};
    row.each([&](float student, float teacher) {
      const Logs at = logs_of(a, stats, student, teacher);
      if (!A::FORWARD_KL) sums[0] = fmaf(at.q, at.log_q - at.log_m, sums[0]);
      if (!A::REVERSE_KL) sums[1] = fmaf(at.p, at.log_p - at.log_m, sums[1]);
    }, student, teacher);
    sums = row.reduce(sums);
    stats.center = sums[0];
    if (row.leads()) {
      const float loss = fmaf(on_q, sums[0], (A::FORWARD_KL ? 1.0f : a.beta) * sums[1]);
      *a.loss.element(token) = live ? loss * LN_2 * scale : 0.0f;
      if constexpr (PRESENT(a.stats)) *reinterpret_cast<RowStatistics*>(a.stats.at(token)) = stats;
    }
  } else if (row.exists()) {
    stats = *reinterpret_cast<const RowStatistics*>(a.stats.at(token));
  }

  if constexpr (PRESENT(a.dstudent)) {
    const float incoming = live ? value_or(a.dloss, token, *a.scales.at(PRESCALE)) * scale : 0.0f;
    const float g = incoming * a.sharpness * LN_2 * (A::FORWARD_KL ? 1.0f : on_q * LN_2);
    row.each([&](float student, float teacher, float& dstudent) {
      const Logs at = logs_of(a, stats, student, teacher);
      dstudent = g * (A::FORWARD_KL ? at.q - at.p : at.q * (at.log_q - at.log_m - stats.center));
    }, student, teacher, row.write(a.dstudent));
  }
}
