#pragma once

#include "core/backend.h"
#include "cpu/threads.h"

namespace jq::cpu {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(Threading threading) : threading_(threading) {}

  Status quantize(const QuantizeParams& params) const override;
  Status dequantize(const DequantizeParams& params) const override;
  Status matmul(const MatmulParams& params, std::string_view plan) const override;
  Status panel_matmul(const MatmulParams& params, int64_t cache_size) const override;
  Status sum_rows(const SumRowsParams& params) const override;
  Status transpose(const TransposeParams& params) const override;

 private:
  Threading threading_;
};

}  // namespace jq::cpu
