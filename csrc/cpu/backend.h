#pragma once

#include "core/backend.h"

namespace jq::cpu {

class CpuBackend final : public Backend {
 public:
  Status quantize(const QuantizeParams& params) const override;
  Status dequantize(const DequantizeParams& params) const override;
  Status matmul(const MatmulParams& params, std::string_view plan) const override;
  Status sum_rows(const SumRowsParams& params) const override;
  Status transpose(const TransposeParams& params) const override;
};

// Names the kernels that this processor gets.
std::string describe();

}  // namespace jq::cpu
