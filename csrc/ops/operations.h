// The table of operations. Both framework adapters register whatever is listed here.
#pragma once

#include "ops/call.h"

namespace jq {

// Each function checks a call, so that no kernel can reach outside its arrays, and runs it.
Status quantize(const Call& call, const Backend& backend);
Status dequantize(const Call& call, const Backend& backend);
Status scaled_matmul(const Call& call, const Backend& backend);
Status linear(const Call& call, const Backend& backend);
Status panel_matmul(const Call& call, const Backend& backend);
Status sum_rows(const Call& call, const Backend& backend);
Status transpose(const Call& call, const Backend& backend);

struct Operation {
  const char* name;
  int inputs;  // the operands after these are written to
  Status (*run)(const Call&, const Backend&);
};

inline constexpr Operation kOperations[] = {
    {"quantize", 8, quantize},           {"dequantize", 3, dequantize},
    {"scaled_matmul", 8, scaled_matmul}, {"linear", 5, linear},
    {"sum_rows", 2, sum_rows},           {"transpose", 1, transpose},
    {"panel_matmul", 8, panel_matmul},
};

}  // namespace jq
