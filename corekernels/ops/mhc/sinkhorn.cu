// mHC's coefficients from its projection, for N streams.
//
//   forward   m = (u * phi) * rsqrt(mean(u^2) + rms_eps),  z = alpha * m + b, split N | N | N x N
//             h_pre = sigmoid(z) + pre_eps,  h_post = post_mult * sigmoid(z)
//             h_res = row_softmax(z) + eps, then divided by (column sums + eps), and tmax - 1 times
//             by (row sums + eps) and (column sums + eps)
//   backward  of y = v / s with s = sum(v) + eps:  dv = (dy - dot(dy, y)) / s,  v = y * s
//
// Work   LANES lanes share a token. Lane i holds h_pre[i], h_post[i] and row i of h_res in
//        registers. Backward runs the iterations again, notes only their divisors, and undoes them
//        one by one.
#include "reduce.cuh"

template <class A>
struct Coefficients {
  static constexpr int N = A::STREAMS, OWN = N + 2;

  const A& a;
  i64 token;
  int i;
  bool live;  // an idle lane holds zeros, so that it adds nothing to a column's sum
  float m[OWN], alpha[OWN], gate[2], softmax[N], res[N];

  DEVICE Coefficients(const A& a) : a(a), token(index() / A::LANES), i(threadIdx.x % A::LANES) {
    live = token < a.tokens && i < N;
  }

  static DEVICE i64 index() { return i64(blockIdx.x) * A::THREADS + threadIdx.x; }

  // Where this lane's k-th value is among the token's.
  DEVICE int column(int k) const { return k < 2 ? k * N + i : (2 + i) * N + k - 2; }

  // From m to the gates and the matrix that the iterations start from.
  DEVICE void activate() {
    float z[OWN], peak = -infinity(), sum = 0.0f;
    UNROLL for (int k = 0; k < OWN; ++k) {
      alpha[k] = k == 0   ? value_or(a.alpha_pre, 0, 0.0f)
                 : k == 1 ? value_or(a.alpha_post, 0, 0.0f)
                          : value_or(a.alpha_res, 0, 0.0f);
      z[k] = live ? fmaf(alpha[k], m[k], value_or(a.b, column(k), 0.0f)) : 0.0f;
    }
    gate[0] = sigmoid(z[0]), gate[1] = sigmoid(z[1]);
    UNROLL for (int j = 0; j < N; ++j) peak = fmaxf(peak, z[2 + j]);
    UNROLL for (int j = 0; j < N; ++j) sum += softmax[j] = fast_exp(z[2 + j] - peak);
    UNROLL for (int j = 0; j < N; ++j) {
      softmax[j] /= sum;
      res[j] = live ? softmax[j] + a.sinkhorn_eps : 0.0f;
    }
  }

  // Calls note(iteration, divisor of row i, divisor of column i) after each iteration.
  template <class Note>
  DEVICE void iterate(Note note) {
    for (i64 iteration = 0; iteration < a.tmax; ++iteration) {
      float row_sum = a.sinkhorn_eps, own_column = 1.0f;
      UNROLL for (int j = 0; j < N; ++j) row_sum += res[j];
      if (iteration == 0 || !live) row_sum = 1.0f;
      const float scale = fast_reciprocal(row_sum);
      UNROLL for (int j = 0; j < N; ++j) {
        const float sum = warp_reduce<A::LANES>(res[j] *= scale) + a.sinkhorn_eps;
        res[j] *= fast_reciprocal(sum);
        if (j == i) own_column = sum;
      }
      note(iteration, row_sum, own_column);
    }
  }
};

KERNEL(mhc_sinkhorn) {
  Coefficients<A> c(a);
  constexpr int N = A::STREAMS, WIDTH = 8 * A::TILES;
  float squares = 0.0f;
  UNROLL for (float& m : c.m) m = 0.0f;
  _Pragma("unroll 4")
  for (int slice = 0; c.live && slice < a.partials.shape[0]; ++slice) {
    squares += *a.partials.at(slice, c.token, 0, WIDTH);
    UNROLL for (int k = 0; k < N + 2; ++k)
      c.m[k] += *a.partials.at(slice, c.token, c.column(k) / WIDTH, c.column(k) % WIDTH);
  }
  const float rstd = rsqrtf(fmaf(squares, a.inverse_cols, a.rms_eps));
  UNROLL for (float& m : c.m) m *= rstd;
  c.activate();
  c.iterate([](i64, float, float) {});
  if (!c.live) return;
  *a.h_pre.element(c.token * N + c.i) = c.gate[0] + a.pre_eps;
  *a.h_post.element(c.token * N + c.i) = c.gate[1] * a.post_mult;
  UNROLL for (int j = 0; j < N; ++j) *a.h_res.element((c.token * N + c.i) * N + j) = c.res[j];
  if constexpr (PRESENT(a.m)) {
    UNROLL for (int k = 0; k < N + 2; ++k)
      *a.m.element(c.token * N * (N + 2) + c.column(k)) = c.m[k];
    if (c.i == 0) *a.rstd.element(c.token) = rstd;
  }
}

// Gives projection.cu its g and decay, padded with zeros. terms[:, token] gets the token's share
// of db, then of the three alphas' gradients.
KERNEL(mhc_sinkhorn_backward) {
  Coefficients<A> c(a);
  constexpr int N = A::STREAMS, M = N * (N + 2);
  const auto incoming = [&](const auto& array, i64 index) {
    return c.live ? value_or(array, index, 0.0f) : 0.0f;
  };
  const i64 own = c.token * N + c.i;
  const float rstd = incoming(a.rstd, c.token);
  float dz[N + 2];
  float* dres = dz + 2;
  UNROLL for (int k = 0; k < N + 2; ++k) c.m[k] = incoming(a.m, c.token * M + c.column(k));
  UNROLL for (int j = 0; j < N; ++j) dres[j] = incoming(a.dh_res, own * N + j);
  c.activate();
  dz[0] = incoming(a.dh_pre, own) * c.gate[0] * (1.0f - c.gate[0]);
  dz[1] = incoming(a.dh_post, own) * a.post_mult * c.gate[1] * (1.0f - c.gate[1]);

  // The gradient of what `values` were before they were divided by their sum, times that sum.
  const auto centre_row = [&](const float (&values)[N]) {
    float dot = 0.0f;
    UNROLL for (int j = 0; j < N; ++j) dot = fmaf(dres[j], values[j], dot);
    UNROLL for (int j = 0; j < N; ++j) dres[j] -= dot;
  };
  if constexpr (PRESENT(a.dh_res)) {
    c.iterate([&](i64 iteration, float row_sum, float column_sum) {
      *a.divisors.at(iteration, 0, c.index()) = row_sum;
      *a.divisors.at(iteration, 1, c.index()) = column_sum;
    });
    for (i64 iteration = a.tmax - 1; iteration >= 0; --iteration) {
      const float row_sum = *a.divisors.at(iteration, 0, c.index());
      const float own_column = *a.divisors.at(iteration, 1, c.index());
      UNROLL for (int j = 0; j < N; ++j) {
        const float sum = shuffle(own_column, threadIdx.x % 32 - c.i + j);
        const float dot = warp_reduce<A::LANES>(dres[j] * c.res[j]);
        dres[j] = c.live ? (dres[j] - dot) * fast_reciprocal(sum) : 0.0f;
        c.res[j] *= sum;
      }
      if (iteration == 0) break;
      centre_row(c.res);
      UNROLL for (int j = 0; j < N; ++j) dres[j] *= fast_reciprocal(row_sum), c.res[j] *= row_sum;
    }
    centre_row(c.softmax);
    UNROLL for (int j = 0; j < N; ++j) dres[j] *= c.softmax[j];
  }

  Sums<3> dalpha{};
  UNROLL for (int k = 0; k < N + 2; ++k) dalpha[smaller(k, 2)] += dz[k] * c.m[k];
  dalpha = warp_reduce<A::LANES>(dalpha);
  if (c.i >= N || c.token >= a.g.shape[0]) return;
  UNROLL for (int k = 0; k < N + 2; ++k) {
    *a.g.at(c.token, c.column(k)) = c.live ? dz[k] * c.alpha[k] * rstd : 0.0f;
    *a.terms.at(c.column(k), c.token) = dz[k];
  }
  if (c.i > 0) return;
  for (int column = M; column < a.g.shape[1]; ++column) *a.g.at(c.token, column) = 0.0f;
  float along_m = 0.0f;
  UNROLL for (int k = 0; k < 3; ++k) {
    *a.terms.at(M + k, c.token) = dalpha[k];
    along_m = fmaf(dalpha[k], c.alpha[k], along_m);
  }
  *a.decay.at(c.token) = -along_m * rstd * rstd * a.inverse_cols;
}
