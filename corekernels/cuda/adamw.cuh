// AdamW on a pack of weights. ops/optimizers/adamw.cu has the formulas.
//
// A last bit can tip a RANDOM rounding. So that takes the very operations of host.py beside it, with
// none fused or approximate.
#include "pack.cuh"
#include "splitmix.cuh"

template <bool RANDOM>
DEVICE float multiply_add(float x, float y, float z) { return RANDOM ? x * y + z : fmaf(x, y, z); }

// All that the elements of one weight share in a step.
struct alignas(16) Factors {
  float gradient, beta1, rate1, beta2, rate2, correction, eps, decay, step_size;
  u32 skip;
  u64 key;

  // For the pack of N that starts at this row-major index. The high half rounds v, and the low half w.
  template <int N>
  DEVICE u64 noise(i64 first) const { return scrambled(key + u64(first) / N * GOLDEN); }

  template <bool RANDOM, int N, class G, class M, class V>
  DEVICE void advance_moments(const G& grads, const M& means, const V& squares, float (&m)[N], float (&v)[N]) const {
    UNROLL for (int j = 0; j < N; ++j) {
      const float g = grads[j] * gradient;
      m[j] = multiply_add<RANDOM>(beta1, means[j], rate1 * g);
      v[j] = multiply_add<RANDOM>(beta2, squares[j], rate2 * g * g);
    }
  }

  template <bool RANDOM, int N, class W>
  DEVICE void advance_weights(const W& weights, const float (&m)[N], const float (&v)[N], float (&w)[N]) const {
    UNROLL for (int j = 0; j < N; ++j) {
      const float below = multiply_add<RANDOM>(RANDOM ? sqrtf(v[j]) : fast_root(v[j]), correction, eps);
      const float ratio = RANDOM ? m[j] / below : m[j] * fast_reciprocal(below);
      w[j] = multiply_add<RANDOM>(-step_size, ratio, weights[j] * decay);
    }
  }
};

// Rounds to nearest or, if RANDOM, up with a probability equal to the part cut off. The 16 random
// bits of each element are the top of a congruential sequence that starts from `noise`.
template <bool RANDOM, class T, int N>
DEVICE Pack<T, N> rounded(const float (&x)[N], u32 noise) {
  if constexpr (RANDOM && same<T, bf16>) {
    static_assert(N == 8, "the host draws noise for eight elements at a time");
    Pack<T, N> pack{};
    UNROLL for (int j = 0; j < N; ++j) {
      noise *= 0x915f77f5u;
      const u32 bits = __float_as_uint(x[j]);
      const u32 sum = x[j] == x[j] ? bits + (noise >> 16) : bits;
      pack.word[j / 2] |= j % 2 ? sum & 0xffff0000u : sum >> 16;
    }
    return pack;
  } else {
    return Pack<T, N>::of(x);
  }
}
