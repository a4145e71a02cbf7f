// Rotary position embedding of q and k [batch, heads, tokens, dim], in one launch.
//
//   for i < pairs:  y[i] = x[i] cos[i] - x[i + pairs] sin[i]
//                   y[i + pairs] = x[i + pairs] cos[i] + x[i] sin[i]
//
// With INTERLEAVED, x[2 i] turns with x[2 i + 1] instead. With `positions`, those say which row of
// the tables each token has.
//
// Later channels pass through. Backward is the same map with `sign` = -1. The tables are
// [planes, batch, tokens, >= pairs]; with PLANES, the later two start at the columns `second` and
// `third`.
//
// Bytes  q and k in and out. A token's threads are neighbours, so its tables are read once.
// Work   A thread takes one vector from each half in HEADS heads, and loads them all first.
#include "pack.cuh"

template <class A, class Table>
DEVICE void read_table(const A& a, const Table& table, i64 batch, i64 token, int column,
                       float (&values)[A::VEC]) {
  using P = Pack<typename Table::Item, A::VEC>;
  const int plane = A::PLANES ? (column >= a.second) + (column >= a.third) : 0;
  if constexpr (PRESENT(a.positions)) {
    token = *a.positions.at(batch, token);
    if (token < 0 || token >= table.shape[2]) {
      report(a.bad_position, token);
      UNROLL for (float& value : values) value = not_a_number();
      return;
    }
  }
  const P pack = P::load(table.at(plane, batch, token, column));
  UNROLL for (int j = 0; j < A::VEC; ++j) values[j] = pack[j];
}

template <class A, class Source, class Target>
DEVICE void rotate(const A& a, const Source& x, const Target& y, i64 batch, i64 token, int head,
                   int column) {
  if constexpr (Target::access != Access::absent) {
    using P = Pack<typename Target::Item, A::VEC>;
    using In = Pack<typename Source::Item, A::VEC>;
    const bool turns = column < a.pairs;
    const bool near = A::INTERLEAVED && turns;
    const int start = near ? 2 * column : column, second = start + (near ? A::VEC : int(a.pairs));
    In low[A::HEADS] = {}, high[A::HEADS] = {};
    if constexpr (Source::access != Access::absent) UNROLL for (int h = 0; h < A::HEADS; ++h) {
      if (head + h >= y.shape[1]) continue;
      if (turns) low[h] = In::load(x.at(batch, head + h, token, start));
      high[h] = In::load(x.at(batch, head + h, token, second));
    }
    float cos[A::VEC] = {}, sin[A::VEC] = {};
    if (turns) {
      read_table(a, a.cos, batch, token, column, cos);
      read_table(a, a.sin, batch, token, column, sin);
    }
    UNROLL for (int h = 0; h < A::HEADS; ++h) {
      if (head + h >= y.shape[1]) continue;
      constexpr int N = A::VEC;
      float turned[2][N];
      const auto given = [&](int e) { return e < N ? low[h][e] : high[h][e - N]; };
      UNROLL for (int j = 0; j < N; ++j) {
        const int one = A::INTERLEAVED ? 2 * j : j, other = one + (A::INTERLEAVED ? 1 : N);
        const float s = sin[j] * a.sign;
        turned[one / N][one % N] = fmaf(given(one), cos[j], -given(other) * s);
        turned[other / N][other % N] = fmaf(given(other), cos[j], given(one) * s);
      }
      UNROLL for (int j = 0; j < N; ++j) turned[1][j] = turns ? turned[1][j] : high[h][j];
      if (turns) P::of(turned[0]).store(y.at(batch, head + h, token, start));
      P::of(turned[1]).store(y.at(batch, head + h, token, second));
    }
  }
}

// Calls work(x, y, batch, token, first head, column) for this thread's part of q or of k.
template <class A, class Work>
DEVICE void with_own_part(const A& a, Work work) {
  using Index = typename A::INDEX;
  const Index thread = Index(blockIdx.x) * A::THREADS + threadIdx.x;
  if (i64(thread) >= a.count) return;
  const Index slot = thread / Index(a.vectors), position = slot / Index(a.groups);
  const Index batch = position / Index(a.tokens), token = position - batch * Index(a.tokens);
  const int column = int(thread - slot * Index(a.vectors)) * A::VEC;
  const int group = int(slot - position * Index(a.groups));
  if (group < a.q_groups) work(a.q, a.q_out, batch, token, group * A::HEADS, column);
  else work(a.k, a.k_out, batch, token, (group - int(a.q_groups)) * A::HEADS, column);
}

template <class A>
DEVICE void prefetch_own_part(const A& a) {
  if (blockIdx.x >= FIRST_BLOCKS) return;
  with_own_part(a, [&](auto x, auto, i64 batch, i64 token, int head, int column) {
    if constexpr (PRESENT(x))
      UNROLL for (int h = 0; h < A::HEADS; ++h) UNROLL for (int side = 0; side < 2; ++side)
        if (head + h < x.shape[1])
          prefetch_l2(x.at(batch, head + h, token, column + side * a.pairs));
  });
}

#undef BEFORE_WAITING
#define BEFORE_WAITING prefetch_own_part

KERNEL(rope) {
  with_own_part(a, [&](const auto&... part) { rotate(a, part...); });
}
