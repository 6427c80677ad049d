// A ring of stages in shared memory, between one warp that loads and the warps that multiply.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/launch.cuh"
#include "cuda/matmul/plan.h"

namespace jq::cuda {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

inline constexpr int kSwizzleAlignment = 1024;
inline constexpr int kScaleSpan = 64;  // a tile starts at a multiple of this many rows of `b`

// A stage holds one step of K for `kM` rows of `a` and `kN` rows of `b`, with any block scales.
// Each thread keeps its own position in the ring.
template <int kM, int kN, bool kBlockScaled>
class Pipeline {
 public:
  struct alignas(kSwizzleAlignment) Tiles {
    uint8_t a[kM][kTileDepth];
    uint8_t b[kN][kTileDepth];
  };

  struct alignas(8) Scales {
    float a[kBlockScaled ? kM : 1];
    float b[kBlockScaled ? kN / kScaleSpan : 1];
  };

  struct Control {
    Barrier filled, released;
    Scales scales;
  };

  static constexpr int kStageBytes = sizeof(Tiles) + sizeof(Control);

  // `sharers` is the number of blocks in the cluster that write into each other's stages.
  __device__ Pipeline(Tiles* tiles, Control* controls, int stages, int sharers)
      : tiles_(tiles), controls_(controls), stages_(stages), sharers_(sharers) {}

  // By one warp, before a barrier over all the sharers.
  __device__ void initialise(int consumer_warps) const {
    for (int stage = lane(); stage < stages_; stage += kWarpSize) {
      controls_[stage].filled.init(kBlockScaled ? 1 + kWarpSize : 1);
      controls_[stage].released.init(consumer_warps * sharers_);
    }
    cutlass::arch::fence_barrier_init();
  }

  __device__ Tiles& tiles() const { return tiles_[stage_]; }
  __device__ const Scales& scales() const { return control().scales; }

  __device__ void advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  // The loading warp's side.

  __device__ void wait_until_released() const { control().released.wait(phase_ ^ 1); }

  // By one lane. Returns the barrier that the copies report to.
  __device__ uint64_t* expect(int bytes) const {
    control().filled.arrive_and_expect_tx(bytes);
    return reinterpret_cast<uint64_t*>(&control().filled);
  }

  // By every lane. A row past the edge repeats the last one; its results are never stored.
  __device__ void load_scales(const MatmulParams& p, int a_row, int b_row, int matrix, int step) const {
    using Copy = cute::SM80_CP_ASYNC_CACHEALWAYS<float>;
    Scales& scales = control().scales;
#pragma unroll
    for (int first = 0; first < kM; first += kWarpSize) {
      const int i = first + lane();
      if (i < kM) Copy::copy(p.a_scale.at(min(a_row + i, int(p.m) - 1))[step], scales.a[i]);
    }
    if (lane() < kN / kScaleSpan) {
      const int block = min(b_row + lane() * kScaleSpan, int(p.n) - 1) / kScaleBlock;
      Copy::copy(p.b_scale.at(block, matrix)[step], scales.b[lane()]);
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&control().filled));
  }

  // The multiplying warps' side.

  __device__ void wait_until_filled() const { control().filled.wait(phase_); }

  __device__ void release() const {
    if (kBlockScaled) __syncwarp();  // every lane has read its scales
    if (sharers_ > 1) {
      control().released.arrive(lane(), lane() < sharers_);
    } else if (lane() == 0) {
      control().released.arrive();
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ Control& control() const { return controls_[stage_]; }

  Tiles* tiles_;
  Control* controls_;
  int stages_, sharers_;
  int stage_ = 0;
  uint32_t phase_ = 0;
};

// The warp's index, in a form that the compiler knows to be the same in every lane.
__device__ __forceinline__ int uniform_warp_index() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
}

}  // namespace jq::cuda
