// The layout in which products read a weight. jaxquant/_ops/layouts.py makes the same one.
//
// A panel is 64 rows of the weight, with K padded to a multiple of 64, stored as
// [K / run][64][run]: one unbroken stretch of memory. A run is what one lane multiplies at once.
// This is also what oneDNN calls BA16a64b4a, BA16a64b2a and BA16a64b, so it serves every processor.
#pragma once

#include "core/params/matmul.h"

namespace jq::cpu {

constexpr int run_length(DType dtype) {
  if (dtype == DType::kInt8) return 4;
  return dtype == DType::kFp8 || dtype == DType::kBfloat16 ? 2 : 1;
}

}  // namespace jq::cpu
