// Adds up the sums of the blocks that split K, through each other's shared memory.
#pragma once

#include "cuda/floats.cuh"
#include "cuda/matmul/pipeline.cuh"
#include "cuda/matmul/scheduler.cuh"

namespace jq::cuda {

// Each block finishes some of the tile's rows, in groups of eight, of which a thread holds four
// sums. It adds the blocks' sums in the order of their steps, so every run gives the same bits.
struct RowShares {
  static constexpr int kGroupRows = 8, kGroupBytes = 4 * sizeof(float);

  int rows, per_block;  // the second in groups

  static RowShares make(int rows, int splits) {
    return {rows, ceil_div(rows, kGroupRows * splits)};
  }

  // A thread has sums in a pair of neighbouring rows, and sends them only if the tile has those.
  __device__ int pairs_of(int split) const {
    constexpr int kPairs = kGroupRows / 2;
    return max(0, min(per_block * kPairs, ceil_div(rows, 2) - split * per_block * kPairs));
  }

  // The part of a tile's rows that a block finishes, counted from its first.
  __device__ Interval share_of(Interval rows, int split) const {
    const int first = split * per_block * kGroupRows;
    return {rows.origin + first, max(rows.begin - first, 0),
            min(rows.end - first, per_block * kGroupRows)};
  }
};

struct SplitBarriers {
  Barrier multiplied;  // no block reads its stages any more
  Barrier arrived;     // the other blocks' sums are in the inbox
};

template <class Sum, class Tiling>
class SplitK {
 public:
  // `inbox` has room for `per_block` groups from every block.
  __device__ SplitK(const ClusterLayout& cluster, RowShares shares, void* inbox,
                    SplitBarriers& barriers)
      : cluster_(cluster),
        shares_(shares),
        inbox_(static_cast<Group*>(inbox) + threadIdx.x),
        barriers_(barriers) {}

  // By one thread, as the block starts.
  __device__ void initialise() const {
    const int pairs = shares_.pairs_of(cluster_.split()) * (cluster_.splits() - 1);
    barriers_.multiplied.init(cluster_.splits() * Tiling::kWarps);
    barriers_.arrived.init(1);
    barriers_.arrived.arrive_and_expect_tx(pairs * Tiling::kHeight * 2 * sizeof(Sum));
  }

  // For an inbox that lies over the stages. Lane i of each warp tells block i.
  __device__ void wait_for_stages() const {
    const int lane = threadIdx.x % kWarpSize;
    __syncwarp();  // it speaks for the whole warp
    barriers_.multiplied.arrive(cluster_.side() + lane * cluster_.sharers(),
                                lane < cluster_.splits());
    barriers_.multiplied.wait(0);
  }

  // Leaves the totals of this block's share at the front of `sums`.
  __device__ __forceinline__ void reduce(Sum (&sums)[Tiling::kSums]) const {
    send(sums);
    barriers_.arrived.wait(0);
#pragma unroll
    for (int i = 0; i < Tiling::kSums / 2; ++i) sums[i] = 0;
#pragma unroll(kGroups <= 4 ? kMaxCluster : 1)
    for (int split = 0; split < (kGroups <= 4 ? kMaxCluster : cluster_.splits()); ++split) {
#pragma unroll
      for (int group = 0; group < kGroups / 2; ++group) {
        const bool sent = split < cluster_.splits() && group < shares_.per_block;
        const Group theirs = sent ? *slot(split, group) : Group{};
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[4 * group + i] += theirs.sums[i];
      }
    }
  }

 private:
  static constexpr int kGroups = Tiling::kSums / 4;

  struct alignas(RowShares::kGroupBytes) Group {
    Sum sums[4];
  };

  __device__ Group* slot(int split, int group) const {
    return inbox_ + (split * shares_.per_block + group) * Tiling::kThreads;
  }

  __device__ __forceinline__ void send(const Sum (&sums)[Tiling::kSums]) const {
    const int own_rank = cute::block_rank_in_cluster();
    uint32_t slots = cute::cast_smem_ptr_to_uint(slot(cluster_.split(), 0));
    uint32_t barrier = cute::cast_smem_ptr_to_uint(&barriers_.arrived);
    asm volatile("" : "+r"(slots), "+r"(barrier));  // or they are worked out for every group
    const int rows = shares_.rows - Tiling::first_place(0).row;
    int rank = cluster_.side(), place = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const auto word = [&](int i) { return bit_cast<uint32_t>(sums[4 * group + i]); };
      const bool local = rank == own_rank, remote = !local & (group * RowShares::kGroupRows < rows);
      asm volatile(
          "{ .reg .pred local, remote; .reg .b32 target, barrier;\n"
          "setp.ne.b32 local, %7, 0; setp.ne.b32 remote, %8, 0;\n"
          "mapa.shared::cluster.u32 target, %4, %6; mapa.shared::cluster.u32 barrier, %5, %6;\n"
          "@local st.shared.v4.b32 [%4], {%0, %1, %2, %3};\n"
          "@remote st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
          "[target], {%0, %1, %2, %3}, [barrier]; }" ::"r"(word(0)),
          "r"(word(1)), "r"(word(2)), "r"(word(3)),
          "r"(slots + place * uint32_t{Tiling::kThreads * sizeof(Group)}), "r"(barrier), "r"(rank),
          "r"(int(local)), "r"(int(remote))
          : "memory");
      const bool full = ++place == shares_.per_block;
      place = full ? 0 : place;
      rank += full ? cluster_.sharers() : 0;
    }
  }

  const ClusterLayout& cluster_;
  const RowShares shares_;
  Group* inbox_;  // this thread's first slot
  SplitBarriers& barriers_;
};

}  // namespace jq::cuda
