// Launches kernels so that, on Hopper, each may start while the one before it still runs
// (programmatic dependent launch). A kernel therefore calls `begin_kernel` before it writes global
// memory, or reads what the previous kernel may write. All earlier kernels have finished,
// unless the previous one has `Release::kAtStart`.
#pragma once

#include <cuda_runtime.h>

#include "core/types.h"
#include "cuda/backend.h"
#include "cuda/device.h"

namespace jq::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;
inline constexpr int kDefaultSharedBytes = 48 * 1024 - kStaticSharedBytes;  // without asking

__device__ __forceinline__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

__device__ __forceinline__ void begin_kernel(Release release) {
  if (release == Release::kAtStart) release_next_kernel();
  wait_for_previous_kernel();
  if (release == Release::kAfterWait) release_next_kernel();
}

struct Grid {
  int64_t blocks;
  dim3 threads;
  int shared_bytes = 0;
  int cluster = 1;
  unsigned blocks_y = 1, blocks_z = 1;
};

template <class... Parameters, class... Arguments>
Status launch(void (*kernel)(Parameters...), const Grid& grid, const Queue& queue,
              const Arguments&... arguments) {
  JQ_REQUIRE(grid.blocks <= INT32_MAX, "the arrays are too large for one launch");
  if (grid.shared_bytes > kDefaultSharedBytes) {
    // Always the same value, because other threads may be launching this kernel too.
    JQ_TRY(check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      queue.device.shared_bytes)));
  }
  cudaLaunchAttribute attributes[2];
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {unsigned(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config = {.gridDim = dim3(grid.blocks, grid.blocks_y, grid.blocks_z),
                                     .blockDim = grid.threads,
                                     .dynamicSmemBytes = size_t(grid.shared_bytes),
                                     .stream = queue.stream,
                                     .attrs = attributes,
                                     .numAttrs = !queue.device.hopper() ? 0u
                                                 : grid.cluster > 1     ? 2u
                                                                        : 1u};
  launch_counts[queue.release != Release::kAtEnd].fetch_add(1, std::memory_order_relaxed);
  return check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace jq::cuda
