// The warp that loads block scales fills one half of their ring while the other half is in use.
#pragma once

#include "cuda/matmul/pipeline.cuh"

namespace jq::cuda {

// Each thread counts the batches for itself.
class ScaleTurns {
 public:
  struct Barriers {
    Barrier filled[2], released[2];

    __device__ void initialise(int multiplying_threads) {
      for (Barrier& barrier : filled) barrier.init(kWarpSize);
      for (Barrier& barrier : released) barrier.init(multiplying_threads);
    }
  };

  __device__ explicit ScaleTurns(Barriers& barriers) : barriers_(barriers) {}

  __device__ int half() const { return batch_ % 2; }

  // The loading warp's side.

  __device__ void wait_until_released() const { barriers_.released[half()].wait(phase() ^ 1); }
  __device__ void hand_over() { arrive(barriers_.filled[batch_++ % 2]); }

  // The multiplying warps' side.

  __device__ void wait_until_filled() const { barriers_.filled[half()].wait(phase()); }
  __device__ void release() { arrive(barriers_.released[batch_++ % 2]); }

 private:
  __device__ uint32_t phase() const { return batch_ / 2 % 2; }

  Barriers& barriers_;
  unsigned batch_ = 0;
};

}  // namespace jq::cuda
