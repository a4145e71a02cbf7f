// The q, k and v projections as one product. Its epilogue is qk_norm_rope.cu on the rounded sums.
//
// Bytes  q, k and v out. With NORMED in training, also q and k as they were before the norm.
// Work   A few lanes take a row of the tile, so that each has several packs to work on at once.
#include "product_dense.cuh"

template <class A>
struct Rotating : Staged {
  using T = typename A::T;
  using P = Pack<T, 8>;
  using Table = Pack<ITEM(A::cos), 8>;
  static constexpr bool BIASED = A::BIASED;
  static constexpr int V = 2, LANES = A::DIM == 256 ? 16 : 8, APART = 8 * LANES;
  // A lane's packs lie in HEADS heads, at the same PLACES in each.
  static constexpr int PLACES = A::DIM > APART ? 2 : 1, HEADS = TILE_COLUMNS / APART / PLACES;
  static constexpr bool BOTH = A::WHOLE && PLACES == 2;  // whether those turn with each other
  struct Fetched { Table cos[PLACES], sin[PLACES]; };

  const A& a;
  int part, first, own, width;
  T *y, *raw;                 // at this lane's first column. Their rows are `width` apart.
  int partner[PLACES];        // how far on the channel is that this one turns with: 0 if none
  float gains[PLACES][2][8];  // of both, the second with the sign of its sine

  DEVICE Rotating(const A& a, const Job& job)
      : a(a), part(job.part), first(job.column), own(threadIdx.x % LANES * 8),
        width(a.y[part].shape[1]), y(a.y[part].at(0, first + own)) {
    if constexpr (A::KEEPS) raw = a.raw[part % V].at(0, first + own);
    UNROLL for (int k = 0; k < PLACES; ++k) {
      partner[k] = channel(k) >= 2 * a.pairs ? 0 : channel(k) < a.pairs ? a.pairs : -a.pairs;
      UNROLL for (int side = 0; side < 2; ++side) UNROLL for (int j = 0; j < 8; ++j) {
        gains[k][side][j] = side && partner[k] > 0 ? -1.0f : 1.0f;
        if constexpr (A::NORMED)
          gains[k][side][j] *= to_float(*a.norms[part % V].at(channel(k) + side * partner[k] + j));
      }
    }
  }

  DEVICE int channel(int place) const { return (own + place * APART) % A::DIM; }

  static DEVICE Pack<T, 2> bias(const A& a, const Job& job, int column) {
    if constexpr (BIASED) {
      const auto& bias = a.biases[job.part];
      return Pack<T, 2>::load(bias.at(smaller<int>(job.column + column, bias.shape[0] - 2)));
    } else return {};
  }

  DEVICE Fetched fetch(Row row) const {
    const u32 token = u32(row.index) % u32(a.cos.shape[0]);
    Fetched angle{};
    UNROLL for (int k = 0; k < PLACES; ++k) {
      const int column = channel(k) + (A::TABLE_SIDES == 1 ? smaller(partner[k], 0) : 0);
      if (part == V || !partner[k]) continue;
      angle.cos[k] = Table::load(a.cos.at(token, column));
      angle.sin[k] = Table::load(a.sin.at(token, column));
    }
    return angle;
  }

  template <class Tile>
  DEVICE void finish(Row row, const Fetched& angle, Tile sums) const {
    const auto store = [&](T* to, int pack, const P& values) {
      const bool exists = row.exists && first + own + pack * APART < width;
      store_once(exists, to + i64(row.index) * width + pack * APART, values.word);
    };
    P x[HEADS * PLACES];
    UNROLL for (int i = 0; i < HEADS * PLACES; ++i) x[i] = sums(own + i * APART);
    if (part == V) {
      UNROLL for (int i = 0; i < HEADS * PLACES; ++i) store(y, i, x[i]);
      return;
    }
    Sums<HEADS> squares{};
    if constexpr (A::NORMED) {
      UNROLL for (int i = 0; i < HEADS * PLACES; ++i) UNROLL for (int j = 0; j < 8; ++j)
        squares[i / PLACES] = fmaf(x[i][j], x[i][j], squares[i / PLACES]);
      squares = warp_reduce<A::DIM / 8 / PLACES>(squares);
    }
    UNROLL for (int i = 0; i < HEADS * PLACES; ++i) {
      const int k = i % PLACES;
      const P other = BOTH ? x[i ^ 1] : sums(own + i * APART + partner[k]);
      const float rstd = A::NORMED ? rsqrtf(fmaf(squares[i / PLACES], 1.0f / A::DIM, a.eps)) : 1.0f;
      float turned[8];
      UNROLL for (int j = 0; j < 8; ++j) {
        const float n = A::NORMED ? x[i][j] * (rstd * gains[k][0][j]) : x[i][j];
        const float gain = !BOTH ? gains[k][1][j] : k ? gains[0][0][j] : -gains[PLACES - 1][0][j];
        const float m = other[j] * (rstd * gain);
        turned[j] = A::WHOLE || partner[k] ? fmaf(n, angle.cos[k][j], m * angle.sin[k][j]) : n;
      }
      store(y, i, P::of(turned));
      if constexpr (A::KEEPS) store(raw, i, x[i]);
    }
  }
};

KERNEL(project_and_rotate) { HopperProduct<Halving<A>, Rotating<A>, A>::run(a); }
