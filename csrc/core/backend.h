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
  // The same with `b` in panels, whose `stride` is their padded K. With a float `b`, `a` is any
  // float dtype and there are no scales. `cache_size` bounds the kernels kept for this K.
  virtual Status panel_matmul(const MatmulParams&, int64_t /*cache_size*/) const {
    return invalid("the weight was packed for the CPU: pack it again on this device");
  }
  virtual Status sum_rows(const SumRowsParams& params) const = 0;
  virtual Status transpose(const TransposeParams& params) const = 0;

 protected:
  ~Backend() = default;
};

}  // namespace jq
