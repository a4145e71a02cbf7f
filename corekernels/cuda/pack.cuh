// N neighbouring elements held raw in registers, and their loads and stores.
#include "numbers.cuh"

template <class T, int N>
struct Pack {
  static constexpr int BYTES = N * sizeof(T);
  static constexpr int WORDS = (BYTES + 3) / 4;
  static constexpr int CHUNK = WORDS < 4 ? WORDS : 4;  // words in one load
  static_assert(same<T, float> || same<T, bf16> || same<T, half>, "a Pack holds floating types");

  u32 word[WORDS];

  DEVICE float operator[](int j) const {
    if constexpr (same<T, float>) return __uint_as_float(word[j]);
    else if constexpr (same<T, bf16>)
      return __uint_as_float(j % 2 ? word[j / 2] & 0xffff0000u : word[j / 2] << 16);
    else return to_float(half{u16(word[j / 2] >> j % 2 * 16)});
  }

  static DEVICE Pack of(const float (&values)[N]) {
    Pack pack;
    UNROLL for (int w = 0; w < WORDS; ++w) {
      if constexpr (same<T, float>) pack.word[w] = __float_as_uint(values[w]);
      else pack.word[w] = round_pair(T{}, values[2 * w], values[N > 1 ? 2 * w + 1 : 0]);
    }
    return pack;
  }

  // `from` and `to` are aligned to the pack's size, or to 16 bytes if that is less.
  static DEVICE Pack load(const T* from) {
    if constexpr (BYTES < 4) return gather(from, 1, 1);
    else {
      Pack pack;
      UNROLL for (int c = 0; c < WORDS / CHUNK; ++c) {
        const Words<CHUNK> chunk = reinterpret_cast<const Words<CHUNK>*>(from)[c];
        UNROLL for (int w = 0; w < CHUNK; ++w) pack.word[c * CHUNK + w] = chunk.word[w];
      }
      return pack;
    }
  }

  DEVICE void store(T* to) const {
    if constexpr (BYTES < 4) scatter(to, 1, 0, 1);
    else UNROLL for (int c = 0; c < WORDS / CHUNK; ++c) {
      Words<CHUNK> chunk;
      UNROLL for (int w = 0; w < CHUNK; ++w) chunk.word[w] = word[c * CHUNK + w];
      store_words(reinterpret_cast<Words<CHUNK>*>(to) + c, chunk);
    }
  }

  // Elements first to count - 1, one by one and `step` apart. The rest are 0.
  static DEVICE Pack gather(const T* from, i64 step, int count, int first = 0) {
    Pack pack{};
    UNROLL for (int j = 0; j < N; ++j) {
      if (j < first || j >= count) continue;
      if constexpr (same<T, float>) pack.word[j] = __float_as_uint(from[j * step]);
      else pack.word[j / 2] |= u32(from[j * step].bits) << j % 2 * 16;
    }
    return pack;
  }

  // Elements first to last - 1, one by one.
  DEVICE void scatter(T* to, i64 step, int first, int last) const {
    UNROLL for (int j = 0; j < N; ++j) {
      if (j < first || j >= last) continue;
      if constexpr (same<T, float>) to[j * step] = __uint_as_float(word[j]);
      else to[j * step].bits = u16(word[j / 2] >> j % 2 * 16);
    }
  }

  // The same at an aligned address, in whole words where it can: each store is a write to L2.
  DEVICE void store_part(T* to, int first, int last) const {
    if constexpr (sizeof(T) == 4) scatter(to, 1, first, last);
    else UNROLL for (int w = 0; w < WORDS; ++w) {
      const bool low = first <= 2 * w && 2 * w < last;
      const bool high = first <= 2 * w + 1 && 2 * w + 1 < last;
      if (low && high) reinterpret_cast<u32*>(to)[w] = word[w];
      if (low && !high) to[2 * w].bits = u16(word[w]);
      if (high && !low) to[2 * w + 1].bits = u16(word[w] >> 16);
    }
  }

  // The 16 bytes that start `bytes` (even, below 16) into the pair low, high.
  static DEVICE Pack splice(const Pack& low, const Pack& high, int bytes) {
    u32 w[8];
    UNROLL for (int i = 0; i < 4; ++i) w[i] = low.word[i], w[i + 4] = high.word[i];
    UNROLL for (int i = 0; i < 6; ++i) w[i] = bytes & 8 ? w[i + 2] : w[i];
    UNROLL for (int i = 0; i < 5; ++i) w[i] = bytes & 4 ? w[i + 1] : w[i];
    Pack pack;
    UNROLL for (int i = 0; i < 4; ++i)
      pack.word[i] = sizeof(T) == 4 ? w[i] : __funnelshift_r(w[i], w[i + 1], (bytes & 2) * 8);
    return pack;
  }
};

// Up to N neighbours along the last axis of `array`, from `from` on: `count` exist and the rest
// read as 0. The first one's index along that axis is a multiple of N.
template <int N, class Source, class T>
DEVICE Pack<T, N> load_some(const Source& array, const T* from, i64 count) {
  if constexpr (Source::access == Access::absent) return {};
  else if (Source::access == Access::aligned && count >= N) return Pack<T, N>::load(from);
  else return Pack<T, N>::gather(from, array.step(Source::rank - 1), int(smaller<i64>(count, N)));
}

template <class Target, class T, int N>
DEVICE void store_some(const Target& array, T* to, i64 count, const Pack<T, N>& pack) {
  if (Target::access == Access::aligned && count >= N) pack.store(to);
  else pack.scatter(to, array.step(Target::rank - 1), 0, int(smaller<i64>(count, N)));
}
