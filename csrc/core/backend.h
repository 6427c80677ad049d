#pragma once

#include <string_view>

#include "core/params.h"
#include "core/status.h"

namespace jq {

// The kernels of one kind of device. An instance is bound to a stream and lives for one call.
class Backend {
 public:
  virtual Status quantize(const QuantizeParams& params) const = 0;
  virtual Status dequantize(const DequantizeParams& params) const = 0;
  // A `plan` that is not empty overrides the choice of kernel, for tests and tuning.
  virtual Status matmul(const MatmulParams& params, std::string_view plan) const = 0;
  virtual Status sum_rows(const SumRowsParams& params) const = 0;
  virtual Status transpose(const TransposeParams& params) const = 0;

 protected:
  ~Backend() = default;
};

}  // namespace jq
