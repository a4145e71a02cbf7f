// Host twin of corekernels/cuda/ptx/cluster.cuh: plain stores, then a barrier over the cluster.
#include "ptx/basic.cuh"

struct Mailbox {
  u64 barrier;

  template <class... Boxes>
  static void open(Boxes&...) { cluster_arrive(); }

  template <int COUNT>
  void send(const u32 (&words)[COUNT], void* to, int blocks) {
    const int rank = threadIdx.x % 32;
    if (rank < blocks) memcpy(in_block(static_cast<u8*>(to), rank), words, sizeof(words));
  }

  void send_word(u32 word, u32* to, int rank) { memcpy(in_block(reinterpret_cast<u8*>(to), rank), &word, 4); }

  void receive(int, int) { cluster_arrive(), cluster_wait(); }
};
