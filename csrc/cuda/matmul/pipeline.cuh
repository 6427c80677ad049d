// A ring of stages in shared memory, between one warp that loads and the warps that multiply.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/launch.cuh"
#include "cuda/matmul/plan.h"
#include "cuda/matmul/scale_ring.cuh"

namespace jq::cuda {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

inline constexpr int kSwizzleAlignment = 1024;

// A stage holds one step of K for `kM` rows of `a` and `kN` rows of `b`. Each thread keeps its own
// position in the ring.
template <int kM, int kN, bool kBlockScaled>
class Pipeline {
 public:
  using Ring = ScaleRing<kM, kN>;
  using Scales = typename Ring::Scales;

  struct alignas(kSwizzleAlignment) Tiles {
    uint8_t a[kM][kTileDepth];
    uint8_t b[kN][kTileDepth];
  };

  struct alignas(16) Control {
    Barrier filled[kMaxStages], released[kMaxStages];
    std::conditional_t<kBlockScaled, Ring, char> scales;
  };

  // `sharers` is the number of blocks in the cluster that write into each other's stages.
  __device__ Pipeline(Tiles* tiles, Control& control, int stages, int sharers)
      : tiles_(tiles), control_(control), stages_(stages), sharers_(sharers) {
    // Lane i of a warp tells sharer i. The shuffle keeps the compiler from working this out again
    // at every step.
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t address =
        cute::set_block_rank(cute::cast_smem_ptr_to_uint(control.released),
                             sharers > 1 ? lane % 2 : cute::block_rank_in_cluster());
    released_ = __shfl_sync(kAllLanes, lane < sharers ? address : 0, lane);
  }

  // By one thread, for every stage, before `fence_barrier_init` and a barrier over the sharers.
  __device__ void initialise(int stage, int consumer_warps) const {
    control_.filled[stage].init(1);
    control_.released[stage].init(consumer_warps * sharers_);
  }

  __device__ Tiles& tiles() const { return tiles_[stage_]; }
  __device__ Tiles& tiles(int stage) const { return tiles_[stage]; }
  __device__ Scales scales() const { return control_.scales.at(position_); }
  __device__ int stage() const { return stage_; }

  __device__ void advance() {
    ++position_;
    if (++stage_ == stages_) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  // The loading warp's side.

  __device__ void wait_until_released() const { control_.released[stage_].wait(phase_ ^ 1); }

  // The barrier that copies into a stage report to.
  __device__ uint64_t* barrier(int stage) const {
    return reinterpret_cast<uint64_t*>(&control_.filled[stage]);
  }
  __device__ uint64_t* barrier() const { return barrier(stage_); }

  // By every lane, at each `step` from `first_step` to `end_step`, before `commit`.
  __device__ void load_scales(const MatmulParams& p, int a_row, int b_row, int matrix, int step,
                              int first_step, int end_step) const {
    if constexpr (kBlockScaled) {
      if ((step - first_step) % Ring::kBatch) return;
      control_.scales.start_load(p, a_row, b_row, matrix, step, end_step, position_);
      cutlass::arch::cpasync_barrier_arrive(barrier());
      __syncwarp();
    }
  }

  // The stage is full once this many bytes of tiles, and its scales, have landed.
  __device__ void commit(int bytes) const {
    if (cute::elect_one_sync()) control_.filled[stage_].arrive_and_expect_tx(bytes);
  }

  // Before the warp ends.
  __device__ void finish_loading() const {
    if (kBlockScaled) cute::cp_async_wait<0>();
  }

  // The multiplying warps' side.

  __device__ bool is_filled() const { return control_.filled[stage_].test_wait(phase_); }
  __device__ void wait_until_filled() const { control_.filled[stage_].wait(phase_); }

  __device__ void release(int stage) const {
    if (kBlockScaled) __syncwarp();  // every lane has read its scales
    if (!released_) return;
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(
                     released_ + stage * uint32_t{sizeof(Barrier)})
                 : "memory");
  }

 private:
  Tiles* tiles_;
  Control& control_;
  int stages_, sharers_;
  uint32_t released_;  // the barriers that this lane arrives on, if any
  int stage_ = 0;
  uint32_t phase_ = 0;
  unsigned position_ = 0;
};

// The warp's index, in a form that the compiler knows to be the same in every lane.
__device__ __forceinline__ int uniform_warp_index() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
}

}  // namespace jq::cuda
