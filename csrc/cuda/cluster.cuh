// Barriers over the blocks of a cluster. The default one fences all of global memory, which takes
// longer than the rest of a small kernel. Every warp must arrive whole.
#pragma once

#include <cuda_runtime.h>

namespace jq::cuda {

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900

// These order no writes. They tell a block that the others have started, or keep it alive while
// they still use its shared memory.
__device__ __forceinline__ void arrive_in_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ __forceinline__ void wait_for_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

__device__ __forceinline__ void meet_cluster() {
  arrive_in_cluster();
  wait_for_cluster();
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
