#pragma once

#include "core/types.h"

namespace jq {

struct SumRowsParams {
  int64_t rows, columns;  // of the matrix that is summed
  Matrix codes;
  int64_t matrix_stride;
  StackIndex stack;
  int32_t* sums;
};

struct TransposeParams {
  int64_t rows, columns;  // of `codes`
  Matrix codes, out;
};

}  // namespace jq
