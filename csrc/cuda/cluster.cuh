// Barriers over the blocks of a cluster. The default one fences all of global memory, which takes
// longer than the rest of a small kernel. Every warp must arrive whole.
#pragma once

#include <cuda_runtime.h>

namespace jq::cuda {

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900

// Orders no writes. It keeps a block alive while others still use its shared memory.
__device__ __forceinline__ void meet_cluster() {
  __syncwarp();
  asm volatile(
      "barrier.cluster.arrive.relaxed.aligned;"
      "barrier.cluster.wait.aligned;" ::
          : "memory");
}

// Lets the other blocks read what this one has written to its own shared memory.
__device__ __forceinline__ void share_with_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  meet_cluster();
}

// The variable in block `rank` that is `own` in this one.
template <class T>
__device__ __forceinline__ const T& in_block(const T& own, int rank) {
  return *static_cast<const T*>(__cluster_map_shared_rank(&own, rank));
}

#endif

}  // namespace jq::cuda
