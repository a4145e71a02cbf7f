// A grouped product (grouped.cuh) for experts with many tokens each. A job is a tile of slots times
// 256 columns of y, or 128 of `w` and 128 of `up`. Neighbouring jobs have the same tile or expert,
// so L2 serves most of their reads.
//
// With the tensor map `left`, a tile's rows of x are neighbours, and box copies bring them a tenth
// faster than threads gather them. A FLIPped `w` has dense columns, and may be followed along the
// terms by `then`.
#include "grouped.cuh"
#include "product_fp8.cuh"
#include "product_portable.cuh"

template <class A>
DEVICE Group<A> group_of(const Job& job) { return {job.part, job.row, job.rows, job.result_row}; }

template <class A>
struct Grouped {
  using G = Group<A>;
  static constexpr int CLUSTER = 1;
  static constexpr bool GATHERED = same<decltype(A::left), Absent>, CLAIMED = true, PACED = false;
  static constexpr bool PAIRED = G::GATED, FLIP_LEFT = false, FLIP_RIGHT = A::FLIP;
  using Gatherer = Either<GATHERED, RowGatherer<Grouped, typename G::T>, NoGatherer>;

  const A& a;
  int terms;

  DEVICE Grouped(const A& a) : a(a), terms(a.x.shape[a.x.rank - 1]) {}

  DEVICE Job job(u32 number) const {
    const u32 tile = number / u32(a.bands), band = number % u32(a.bands);
    const G group = tile < a.tiles.shape[0] ? G::of(a, tile) : G{};
    Job job{};
    job.steps = group.count ? larger(tiles(i64(terms) * sizeof(typename G::T), 128), 1) : 0;
    job.part = group.expert, job.row = group.start, job.rows = group.count;
    job.result_row = group.padded;
    job.column = band * (PAIRED ? PAIRED_COLUMNS : TILE_COLUMNS);
    return job;
  }

  static DEVICE int first_column(const Job& job, int half) {
    return job.column + (PAIRED ? 0 : half * PAIRED_COLUMNS);
  }

  DEVICE auto left_row(const Job& job, int i) const { return group_of<A>(job).x_row(a, i); }

  DEVICE auto right_row(const Job& job, int half, int i) const {
    const i64 row = smaller<i64>(first_column(job, half) + i, a.w.shape[1] - 1);
    return half ? G::second(a).at(job.part, row) : a.w.at(job.part, row);
  }

  DEVICE bool is_later(int term) const { return PRESENT(a.then) && term >= terms / 2; }

  template <bool>
  DEVICE Line<typename G::T> line(const Job& job, int term) const {
    const int own = term - is_later(term) * (terms / 2), room = int(a.w.shape[1]) - job.column;
    if (own >= a.w.shape[2]) return {a.w.data, 0};
    if constexpr (PRESENT(a.then))
      if (is_later(term)) return {a.then.at(job.part, job.column, own), room};
    return {a.w.at(job.part, job.column, own), room};
  }

  template <class Stage>
  DEVICE void load(const Job& job, int step, Stage& to, Barrier& full) const {
    if constexpr (!GATHERED)
      to.load_left(a.left, full, job, group_of<A>(job).template index<A::FROM>(a, 0), step * TERMS);
    if constexpr (FLIP_RIGHT) {
      const bool later = is_later(step * TERMS);
      to.right.start(a.halves[later], full, job.column, job.part, step * TERMS - later * (terms / 2));
    } else {
      UNROLL for (int half = 0; half < 2; ++half)
        load_box(to.right.at(half * PAIRED_COLUMNS, 0), a.halves[half], full, job.part,
                 first_column(job, half), step * TERMS);
    }
  }
};

// The same in FP8. `x` and `w` hold pairs of codes.
template <class A>
struct ScaledGroups : Grouped<A> {
  using Grouped<A>::Grouped;

  template <class Add>
  DEVICE void each_operand(const Job& job, int row, Add add) const {
    const A& a = this->a;
    const auto left = [&](int i) {
      return a.x_scales.at(group_of<A>(job).template index<A::FROM>(a, smaller(i, job.rows - 1)));
    };
    const auto right = [&](int half) {
      return a.w_scales.at(job.part, smaller(job.column / FP8_BLOCK + half, int(a.w_scales.shape[1]) - 1));
    };
    add(e4m3{}, job.steps, scales_from(0, left(row), left(row + 8), right(0), right(1)));
  }
};

template <class A> constexpr bool HAS_SCALES<ScaledGroups<A>> = true;

template <class A>
struct Scattering : InRegisters {
  static constexpr bool KEEPS = PRESENT(A::kept_gate);  // then there are no registers left for y
  using Out = Backlog<typename A::T, 32 / (1 + Group<A>::GATED), 2 + 2 * KEEPS>;

  const A& a;
  Group<A> group;
  int slot;
  u32 rows[2];

  DEVICE Scattering(const A& a, const Job& job, int slot)
      : a(a), group(group_of<A>(job)), slot(slot) {
    UNROLL for (int h = 0; h < 2; ++h)
      rows[h] = group.y_index(a, smaller(slot + 8 * h, group.count - 1));
  }

  template <int N, class Writer>
  DEVICE void finish(const Strip<N>& sums, int column, Writer& out) {
    constexpr int OWN = N >> Group<A>::GATED;
    UNROLL for (int h = 0; h < 2; ++h) {
      forget(rows[h]);  // so that nothing waited for its load before now
      const int room = slot + 8 * h < group.count ? int(a.y.shape[1]) - column : 0;
      const auto place = [&](int i, int e) { return column + 8 * i + int(threadIdx.x % 4 * 2) + e; };
      const auto y = [&](int i, int e) {
        return group.finish(a, place(i, e), sums[i][2 * h + e], sums[(i + OWN) % N][2 * h + e]);
      };
      if constexpr (KEEPS) {
        AtOnce().put<OWN>(h, a.y.at(rows[h], column), room, y);
        const auto keep = [&](const auto& kept, const auto& bias, int side) {
          out.template put<OWN>(2 * h + side, kept.at(rows[h], column), room, [&](int i, int e) {
            return group.biased(sums[side * OWN + i][2 * h + e], bias, place(i, e));
          });
        };
        keep(a.kept_gate, a.bias, 0), keep(a.kept_up, a.up_bias, 1);
      } else {
        out.template put<OWN>(h, a.y.at(rows[h], column), room, y);
      }
    }
  }
};

KERNEL(moe_prefill) { PortableProduct<Grouped<A>, Scattering<A>, A>::run(a); }
KERNEL(moe_prefill_fp8) { HopperProduct<ScaledGroups<A>, Scattering<A>, A>::run(a); }
KERNEL(moe_prefill_hopper) { HopperProduct<Grouped<A>, Scattering<A>, A>::run(a); }
