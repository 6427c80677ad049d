#pragma once

#include "core/params/experts.h"
#include "core/status.h"
#include "cpu/threads.h"

namespace jq::cpu {

class CpuBackend {
 public:
  explicit CpuBackend(Threading threading) : threading_(threading) {}

  CpuBackend before_our_kernel() const { return *this; }  // only CUDA overlaps kernels

  // The file of each operation's kernel defines this for its parameters.
  template <class Params>
  Status run(const Params& params) const;

  Status matmul(MatmulParams params, std::string_view plan) const;
  Status gated_matmul(GatedMatmulParams params, std::string_view plan) const;
  Status ragged_matmul(const RaggedMatmulParams& params, std::string_view plan) const;
  Status segmented_matmul(const SegmentedMatmulParams& params, std::string_view plan) const;
  Status moe(const MoeParams& params, std::string_view plan) const;
  static bool reads(Layout) { return true; }

 private:
  Threading threading_;
};

}  // namespace jq::cpu
