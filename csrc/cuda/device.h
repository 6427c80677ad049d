#pragma once

#include <cuda_runtime_api.h>

#include "core/status.h"
#include "cuda/release.h"

namespace jq::cuda {

inline constexpr int kMaxCluster = 8;
inline constexpr int kStaticSharedBytes = 1024;  // set aside for a kernel's `__shared__` variables

struct Device {
  int ordinal;
  int multiprocessors;
  int shared_bytes;   // the most dynamic shared memory that one block may have
  int code_version;   // the architecture that the loaded kernels were compiled for: 80, 89 or 90
  float memory_rate;  // the peak, in bytes a nanosecond
  // On Hopper, how many clusters of each size run at once, with a multiprocessor for each block.
  int clusters[kMaxCluster + 1];

  // A newer chip runs the PTX for 8.9, and so lacks Hopper's instructions like an older one.
  bool hopper() const { return code_version == 90; }
};

// Where kernels are launched.
struct Queue {
  Device device;
  cudaStream_t stream;
  Release release = Release::kAtEnd;  // each kernel passes it to `begin_kernel`

  // For a kernel that is not the last of its operation.
  Queue before_our_kernel() const { return {device, stream, Release::kAfterWait}; }
};

Status check(cudaError_t error);

// The queue for `stream` on the current device.
Status make_queue(cudaStream_t stream, Queue& queue, Release release = Release::kAtEnd);

}  // namespace jq::cuda
