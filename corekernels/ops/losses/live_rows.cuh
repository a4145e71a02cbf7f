// The schedule of the fused linear cross entropy's products on Hopper, which reads on the device
// how many rows of their chunk are live. Each product has one of three roles:
//
//   LOGITS    x[live, hidden] weight[classes, hidden]^T
//   DX        g[live, classes] weight[classes, hidden]
//   DWEIGHT   g[live, classes]^T x[live, hidden]
#include "product_dense.cuh"

enum { LOGITS, DX, DWEIGHT };

// The rows of the result that a cluster takes. Tall tiles are always `Swapped`.
template <class A> constexpr int ROWS_OF_A_JOB = A::TALL ? TALL_COLUMNS : SQUARE;

template <class A>
DEVICE int live_rows(const A& a) {
  return larger(smaller(*a.count.data - a.first_row, a.height), i64(0));
}

// Into how many shares the terms of dx go. It has few squares with very long sums, so a partly
// live chunk would leave most of the card idle. Each share takes `down` rows of squares.
template <class A>
DEVICE int shares_of_dx(const A& a, int down) {
  const int squares = down * a.across, room = tiles(a.rows, ROWS_OF_A_JOB<A>) / larger(down, 1);
  const auto time = [&](int shares) { return float(tiles(squares * shares, a.clusters)) / shares; };
  int best = 1;
  for (int shares = 2; shares <= smaller(room, int(a.steps)); ++shares)
    if (time(shares) < 0.95f * time(best)) best = shares;
  return best;
}

template <class A>
struct Live : Dense<A> {
  DEVICE Live(const A& a) : Dense<A>(a) {
    const int live = larger(live_rows(a), int(a.least_rows));
    if constexpr (A::ROLE == DWEIGHT) this->steps = tiles(live, TERMS);
    this->down = A::ROLE == DWEIGHT ? tiles(a.rows, ROWS_OF_A_JOB<A>) : tiles(live, ROWS_OF_A_JOB<A>);
    if constexpr (A::ROLE == DX) this->shares = shares_of_dx(a, this->down);
  }
};
