// Words sent between the blocks of a cluster. The receiver counts their bytes on a barrier in its
// own shared memory, which spares the fence over all of memory that a cluster barrier costs.
#include "ptx/basic.cuh"

struct Mailbox {
  u64 barrier;

  // Every thread of the cluster calls this, and later `cluster_wait` before it sends anything.
  template <class... Boxes>
  static DEVICE void open(Boxes&... boxes) {
    if (threadIdx.x == 0) {
      (boxes.init(), ...);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  // Lane r of a warp stores `words` at `to` in block r, for each r below `blocks`. The warp's
  // earlier loads end first, so a block that has received the words may overwrite what those read.
  template <int COUNT>
  DEVICE void send(const u32 (&words)[COUNT], void* to, int blocks) {
    asm volatile("fence.acq_rel.cta;" ::: "memory");
    __syncwarp();
    const int rank = threadIdx.x % 32;
    if (rank >= blocks) return;
    const u32 slot = address_in(rank, to), box = address_in(rank, this);
    UNROLL for (int w = 0; w < COUNT; ++w) store(slot + 4 * w, words[w], box);
  }

  // This lane alone stores a word in the block `rank`, at a place that has not been read.
  DEVICE void send_word(u32 word, u32* to, int rank) { store(address_in(rank, to), word, address_in(rank, this)); }

  // Every thread of the cluster waits for the `bytes` sent to its block. `parity` is 0 in a
  // mailbox's first use, and then alternates.
  DEVICE void receive(int bytes, int parity) {
    if (threadIdx.x == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address(this)),
                   "r"(bytes) : "memory");
    if (arrived(parity)) return;
    for (const i64 start = clock64(); !arrived(parity);)
      if (clock64() - start > (1ll << 37)) __trap();  // a minute: a mistake can't hang the GPU
  }

 private:
  DEVICE void init() { asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address(this)) : "memory"); }

  static DEVICE void store(u32 to, u32 word, u32 box) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 ::"r"(to), "r"(word), "r"(box) : "memory");
  }

  DEVICE bool arrived(int parity) const {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                 "selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(address(this)), "r"(parity)
                 : "memory");
    return done;
  }

  static DEVICE u32 address(const void* shared) { return u32(__cvta_generic_to_shared(shared)); }

  static DEVICE u32 address_in(int rank, const void* shared) {
    u32 mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address(shared)), "r"(rank));
    return mapped;
  }
};
