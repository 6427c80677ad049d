// A ring of stages in shared memory, between the thread that loads and the warps that multiply.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/launch.cuh"
#include "cuda/matmul/plan.h"

namespace jq::cuda {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

inline constexpr int kSwizzleAlignment = 1024;

// Hands over all that this thread has read and written in shared memory.
__device__ __forceinline__ void arrive(Barrier& barrier) {
  const uint32_t address = cute::cast_smem_ptr_to_uint(&barrier);
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
}

// The threads of a block that meet at a barrier of their own. `__syncthreads` has number 0.
enum Team { kMultipliers = 1, kQuantizers, kFirstWarpgroup };

template <int kThreads>
__device__ __forceinline__ void meet(int team) {
  asm volatile("bar.sync %0, %1;" ::"r"(team), "n"(kThreads) : "memory");
}

// The warp's index, in a form that the compiler knows to be the same in every lane.
__device__ __forceinline__ int uniform_warp_index() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
}

// A stage holds one step of K for `kM` rows of `a` and `kN` rows of `b`. Each thread keeps its own
// position in the ring.
template <int kM, int kN>
class Pipeline {
 public:
  struct alignas(kSwizzleAlignment) Stage {
    uint8_t a[kM][kTileDepth];
    uint8_t b[kN][kTileDepth];
  };

  struct Barriers {
    Barrier filled[kMaxStages], released[kMaxStages];
  };

  // `sharers` is 2 if this block and its neighbour in the cluster write into each other's stages.
  __device__ Pipeline(Stage* stages, Barriers& barriers, int count, int sharers)
      : stages_(stages), barriers_(barriers), count_(count), sharers_(sharers) {
    // Lane i of a warp tells sharer i. The shuffle keeps the compiler from working this out again
    // at every step.
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t address =
        cute::set_block_rank(cute::cast_smem_ptr_to_uint(barriers.released),
                             (cute::block_rank_in_cluster() & -sharers) + (lane & (sharers - 1)));
    released_ = __shfl_sync(kAllLanes, lane < sharers ? address : 0, lane);
  }

  // By one thread, for every stage, before `fence_barrier_init` and a barrier over the sharers.
  __device__ void initialise(int stage, int multiplying_warps) const {
    barriers_.filled[stage].init(1);
    barriers_.released[stage].init(multiplying_warps * sharers_);
  }

  __device__ Stage& stage() const { return stages_[index_]; }
  __device__ Stage& first_stage() const { return stages_[0]; }
  __device__ int index() const { return index_; }

  __device__ void advance() {
    if (++index_ == count_) {
      index_ = 0;
      phase_ ^= 1;
    }
  }

  // The loading thread's side.

  __device__ void wait_until_released() const { barriers_.released[index_].wait(phase_ ^ 1); }

  // It arrives on this once, and its copies into the stage report to it.
  __device__ Barrier& filled() const { return barriers_.filled[index_]; }
  __device__ uint64_t* filled_word() const { return reinterpret_cast<uint64_t*>(&filled()); }

  // No block may leave while a sharer still signals it.
  __device__ void wait_for_sharers() {
#pragma unroll 1
    for (int i = 0; i < count_; ++i, advance()) wait_until_released();
  }

  // The multiplying warps' side.

  __device__ bool is_filled() const { return barriers_.filled[index_].test_wait(phase_); }
  __device__ void wait_until_filled() const { barriers_.filled[index_].wait(phase_); }

  __device__ void release(int index) const {
    if (!released_) return;
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(
                     released_ + index * uint32_t{sizeof(Barrier)})
                 : "memory");
  }

 private:
  Stage* stages_;
  Barriers& barriers_;
  int count_, sharers_;
  uint32_t released_;  // the barriers that this lane arrives on, if any
  int index_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace jq::cuda
