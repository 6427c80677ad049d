// Barriers over the blocks of a cluster. The default one fences all of global memory, which takes
// longer than the rest of a small kernel. Every warp must arrive whole.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>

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

// Reads the variable in block `rank` that is `own` in this one.
template <class T>
__device__ __forceinline__ T read_from_block(const T& own, int rank) {
  static_assert(sizeof(T) == 4 || (sizeof(T) == 16 && alignof(T) == 16));
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(uint32_t(__cvta_generic_to_shared(&own))), "r"(rank));
  uint4 words;
  if constexpr (sizeof(T) == 4) {
    asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(words.x) : "r"(address));
  } else {
    asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "r"(address));
  }
  T value;
  memcpy(&value, &words, sizeof(T));
  return value;
}

#endif

}  // namespace jq::cuda
