// The CUDA back end as the bindings see it: no CUDA header is needed to include this.
#pragma once

#include <vector>

#include "core/backend.h"

struct CUstream_st;

namespace jq::cuda {

using Stream = CUstream_st*;

// Launches on the current device. No call allocates or synchronises, so all can be captured.
class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(Stream stream) : stream_(stream) {}

  Status quantize(const QuantizeParams& params) const override;
  Status dequantize(const DequantizeParams& params) const override;
  Status matmul(const MatmulParams& params, std::string_view plan) const override;
  Status sum_rows(const SumRowsParams& params) const override;
  Status transpose(const TransposeParams& params) const override;

 private:
  Stream stream_;
};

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
