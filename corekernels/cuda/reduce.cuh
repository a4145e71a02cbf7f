// Reductions over a warp, a block or a cluster. The order is fixed, so every run gives the same
// bits, and every thread gets the result.
#include "numbers.cuh"
#include "ptx/cluster.cuh"

// Any struct of whole words, as held by another lane.
template <class V, class Move>
DEVICE V moved(V value, Move move) {
  u32 words[sizeof(V) / 4];
  memcpy(words, &value, sizeof(V));
  UNROLL for (u32& word : words) word = move(word);
  memcpy(&value, words, sizeof(V));
  return value;
}

template <class V>
DEVICE V shuffle(V value, int lane) {
  return moved(value, [=](u32 word) { return shuffle_word(word, lane); });
}

template <class V>
DEVICE V shuffle_xor(V value, int mask) {
  return moved(value, [=](u32 word) { return shuffle_xor_word(word, mask); });
}

// Lane c of each four gets word c of all four: a row of four tensor-core tiles becomes 16 bytes.
DEVICE void transpose_in_fours(u32 (&words)[4]) {
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = threadIdx.x & bit;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const u32 got = shuffle_xor_word(upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? got : words[i];
      words[i + bit] = upper ? words[i + bit] : got;
    }
  }
}

struct Add {
  template <class V> DEVICE V operator()(V a, V b) const { return a + b; }
};

struct Max {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Several sums, reduced together for the price of one barrier.
template <int N>
struct Sums {
  float value[N];
  DEVICE float& operator[](int i) { return value[i]; }
  DEVICE Sums operator+(Sums other) const {
    UNROLL for (int i = 0; i < N; ++i) other.value[i] += value[i];
    return other;
  }
};

// The largest value, at its first column.
struct Highest {
  float value;
  u32 column;
  DEVICE Highest operator+(Highest other) const {
    return other.value > value || (other.value == value && other.column < column) ? other : *this;
  }
};

// log(sum(exp(z))) as peak + log(sum), kept apart so that large values lose nothing.
struct LogSum {
  float peak, sum;

  // The peak starts finite, so that exp(-inf - peak) is 0 and not NaN.
  static DEVICE LogSum none() { return {-FLOAT_MAX, 0.0f}; }

  DEVICE void raise(float higher) {
    sum *= fast_exp(peak - higher);
    peak = higher;
  }

  DEVICE LogSum operator+(LogSum other) const {
    LogSum own = *this;
    const float higher = fmaxf(peak, other.peak);
    own.raise(higher), other.raise(higher);
    return {higher, own.sum + other.sum};
  }
};

// Over each aligned group of LANES lanes.
template <int LANES = 32, class V, class Combine = Add>
DEVICE V warp_reduce(V value, Combine combine = {}) {
  UNROLL for (int mask = LANES / 2; mask > 0; mask /= 2)
    value = combine(value, shuffle_xor(value, mask));
  return value;
}

// Reduces over each aligned group of LANES threads, in all CLUSTER blocks of a cluster. Every
// thread of the block or cluster must call it equally often. It uses the first BYTES of shared
// memory.
template <int THREADS, int LANES = THREADS, int CLUSTER = 1>
struct Reducer {
  static constexpr int SLOT = 32;  // bytes for one warp's value
  static constexpr int WARPS = LANES / 32;
  static constexpr int BYTES = 2 * SLOT * THREADS / 32 * CLUSTER;
  static_assert((LANES & (LANES - 1)) == 0, "LANES must be a power of two");

  int round = 0;

  // A block may write to another's shared memory only once that one runs.
  DEVICE Reducer() {
    if constexpr (CLUSTER > 1) Mailbox::open(mailbox(0), mailbox(1));
  }

  // In a cluster, each of the two buffers ends in a mailbox.
  static DEVICE Mailbox& mailbox(int buffer) {
    return shared_memory<Mailbox>()[(buffer + 1) * (BYTES / 2) / sizeof(Mailbox) - 1];
  }

  template <class V, class Combine = Add>
  DEVICE V operator()(V value, Combine combine = {}) {
    static_assert(sizeof(V) <= SLOT, "a reduced value has at most 32 bytes");
    value = warp_reduce<(LANES < 32 ? LANES : 32)>(value, combine);
    if constexpr (LANES <= 32) {
      __syncwarp();
      return value;
    } else {
      // Rounds alternate between two buffers, so one barrier each is enough.
      V* slots = reinterpret_cast<V*>(shared_memory<u8>() + round % 2 * (BYTES / 2));
      const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
      if constexpr (CLUSTER > 1) {
        static_assert(sizeof(V) < SLOT, "in a cluster, a reduced value has at most 28 bytes");
        u32 words[sizeof(V) / 4];
        memcpy(words, &value, sizeof(V));
        if (round == 0) cluster_wait();
        mailbox(round % 2).send(words, slots + blockIdx.x % CLUSTER * WARPS + warp, CLUSTER);
        mailbox(round % 2).receive(sizeof(V) * WARPS * CLUSTER, round / 2 % 2);
      } else {
        if (lane == 0) slots[warp] = value;
        __syncthreads();
        slots += warp / WARPS * WARPS;
      }
      ++round;
      value = slots[lane % WARPS];
      UNROLL for (int b = 1; b < CLUSTER; ++b)
        value = combine(value, slots[b * WARPS + lane % WARPS]);
      return warp_reduce<WARPS>(value, combine);
    }
  }

  // Whether any of the groups that must call the reducer together votes yes: the condition of a
  // loop around a reduction. All threads of a group must vote alike.
  DEVICE bool any(bool vote) {
    if constexpr (LANES == THREADS) return vote;
    else if constexpr (LANES <= 32) return lanes_where(vote) != 0;
    else {
      int* votes = reinterpret_cast<int*>(shared_memory<u8>() + round++ % 2 * (BYTES / 2));
      if (threadIdx.x % LANES == 0) votes[threadIdx.x / LANES] = vote;
      __syncthreads();
      return lanes_where(votes[threadIdx.x % (THREADS / LANES)]) != 0;
    }
  }
};
