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

// dx has few squares with very long sums, so its last wave would leave much of the card idle. After
// the `whole` waves, the `rest` of the squares are therefore cut into `count` shares each. The n-th
// job writes the n-th ROWS_OF_A_JOB rows of `a.sums`, so a square's shares lie `rest` apart.
struct Shares {
  int rest, whole, count = 1;

  template <class A>
  DEVICE Shares(const A& a, int squares) : rest(squares % int(a.clusters)), whole(squares - rest) {
    const int room = (int(a.sums.shape[0]) / ROWS_OF_A_JOB<A> - whole) / larger(rest, 1);
    const auto time = [&](int shares) { return float(tiles(rest * shares, a.clusters)) / shares; };
    const int most = smaller(smaller(room, int(a.steps)), whole ? 8 : room);
    for (int shares = 2; rest && shares <= most; ++shares)
      if (time(shares) < 0.95f * time(count)) count = shares;
  }
};

// Swapped tall tiles are wide ones of the result, so a wave reads least with many rows of them.
struct WideBands : Bands<true> {
  static constexpr bool PACED = true;
  static DEVICE u32 height(u32 across, u32) { return across > 5 ? 12 : 1; }
};

template <class A> using LiveBands = Either<A::TALL, WideBands, PacedBands>;

template <class A>
struct Live : Dense<A, LiveBands<A>> {
  DEVICE Live(const A& a) : Dense<A, LiveBands<A>>(a) {
    const int live = larger(live_rows(a), int(a.least_rows));
    if constexpr (A::ROLE == DWEIGHT) this->steps = tiles(live, TERMS);
    this->down = A::ROLE == DWEIGHT ? tiles(a.rows, ROWS_OF_A_JOB<A>) : tiles(live, ROWS_OF_A_JOB<A>);
  }
};
