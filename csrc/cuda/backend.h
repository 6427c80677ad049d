// The CUDA back end as the bindings see it: no CUDA header is needed to include this.
#pragma once

#include <atomic>
#include <vector>

#include "core/params/experts.h"
#include "core/status.h"
#include "cuda/release.h"

struct CUstream_st;

namespace jq::cuda {

using Stream = CUstream_st*;

// Launches on the current device. No call allocates or synchronises, so all can be captured.
class CudaBackend {
 public:
  // `release` is that of an operation's last kernel.
  CudaBackend(Stream stream, Release release) : stream_(stream), release_(release) {}

  // For the steps of an operation that another of its steps follows.
  CudaBackend before_our_kernel() const { return {stream_, Release::kAfterWait}; }

  // The file of each operation's kernel defines this for its parameters.
  template <class Params>
  Status run(const Params& params) const;

  Status matmul(const MatmulParams& params, std::string_view plan) const;
  Status gated_matmul(const GatedMatmulParams& params, std::string_view plan) const;
  Status ragged_matmul(const RaggedMatmulParams& params, std::string_view plan) const;
  Status segmented_matmul(const SegmentedMatmulParams& params, std::string_view plan) const;
  Status moe(const MoeParams& params, std::string_view plan) const;
  static bool reads(Layout layout) { return layout == Layout::kRows; }

 private:
  Stream stream_;
  Release release_;
};

// The launches so far that release the next kernel at their end, and early. For tests.
inline std::atomic<int64_t> launch_counts[2];

// Makes a device current, and restores the previous one when it goes out of scope.
class DeviceScope {
 public:
  Status enter(int device);
  ~DeviceScope();

 private:
  int previous_ = -1;
};

struct DeviceSummary {
  std::string name;
  int capability;  // 90 for 9.0
  int multiprocessors;
  std::string kernels;
};

// Empty on a machine with no GPU or no driver.
std::vector<DeviceSummary> list_devices();

// The plan that a product of this shape gets. Only the sizes, dtype and flags of `params` count.
Status describe_matmul(const MatmulParams& params, std::string& plan);

}  // namespace jq::cuda
