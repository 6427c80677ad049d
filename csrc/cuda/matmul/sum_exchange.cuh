// Adds up the sums of the blocks that split K, through each other's shared memory.
#pragma once

#include "cuda/floats.cuh"
#include "cuda/matmul/pipeline.cuh"

namespace jq::cuda {

// The tokens are dealt to the blocks in groups of eight, for each of which a thread holds four
// sums. It sends them to the thread with its own index in the block that owns the group, which
// adds them in the order of the blocks, so that every run gives the same bits.
template <class Sum, int kTokens, int kThreads>
class SumExchange {
 public:
  static int bytes(int blocks) { return round_up(kGroups, blocks) * sizeof(Slot); }

  __device__ SumExchange(void* slots, Barrier& arrived, int blocks, int tokens)
      : slots_(static_cast<Slot*>(slots)),
        arrived_(arrived),
        blocks_(blocks),
        rank_(cute::block_rank_in_cluster()),
        groups_(min(kGroups, ceil_div(tokens, 8))) {}

  // By one thread, before a barrier over the cluster.
  __device__ void initialise() const {
    int owned = 0;
#pragma unroll 1
    for (int group = rank_; group < groups_; group += blocks_) ++owned;
    arrived_.init(1);
    arrived_.arrive_and_expect_tx(owned * (blocks_ - 1) * sizeof(Slot));
  }

  // Sends this thread's sums to their owners, and waits for those that this block owns.
  __device__ __forceinline__ void trade(const Sum (&sums)[kTokens / 2]) const {
    int owner = 0, first_slot = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const Quad quad = {sums[4 * group], sums[4 * group + 1], sums[4 * group + 2],
                         sums[4 * group + 3]};
      Quad& slot = slots_[first_slot + rank_][threadIdx.x];
      if (group < groups_ && owner == rank_) slot = quad;
      if (group < groups_ && owner != rank_) send(quad, slot, owner);
      const bool wraps = owner + 1 == blocks_;
      owner = wraps ? 0 : owner + 1;
      first_slot += wraps ? blocks_ : 0;
    }
    arrived_.wait(0);
  }

  // Calls `visit(group, sums)` for each group that this block owns.
  template <class Visit>
  __device__ __forceinline__ void for_each_total(Visit visit) const {
    constexpr int kAtOnce = kGroups >= 8 ? 4 : kGroups / 2;  // to hide the latency of the loads
#pragma unroll 1
    for (int first = 0; first + rank_ < groups_; first += kAtOnce * blocks_) {
      Quad totals[kAtOnce] = {};
#pragma unroll 1
      for (int block = 0; block < blocks_; ++block) {
#pragma unroll
        for (int t = 0; t < kAtOnce; ++t) {
          const Quad part = slots_[own_round(first, t) + block][threadIdx.x];
#pragma unroll
          for (int i = 0; i < 4; ++i) totals[t].sums[i] += part.sums[i];
        }
      }
#pragma unroll
      for (int t = 0; t < kAtOnce; ++t) visit(own_round(first, t) + rank_, totals[t].sums);
    }
  }

 private:
  static constexpr int kGroups = kTokens / 8;

  struct alignas(16) Quad {
    Sum sums[4];
  };
  using Slot = Quad[kThreads];

  // The first slot `t` rounds after `first`. Past the last, `first` is done again, which is cheaper
  // than a branch.
  __device__ int own_round(int first, int t) const {
    return first + t * blocks_ + rank_ < groups_ ? first + t * blocks_ : first;
  }

  __device__ void send(const Quad& quad, Quad& slot, int block) const {
    const auto remote = [&](const void* own) {
      return cute::set_block_rank(cute::cast_smem_ptr_to_uint(own), block);
    };
    const auto word = [&](int i) { return bit_cast<uint32_t>(quad.sums[i]); };
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
        "[%5];" ::"r"(remote(&slot)),
        "r"(word(0)), "r"(word(1)), "r"(word(2)), "r"(word(3)), "r"(remote(&arrived_)));
  }

  Slot* slots_;
  Barrier& arrived_;
  int blocks_, rank_, groups_;
};

}  // namespace jq::cuda
