#pragma once

#include <cstddef>

#include "core/types.h"

namespace jq::cpu {

// The address of an element, whatever the matrix's dtype.
inline std::byte* address(const Matrix& matrix, int64_t row, int64_t column = 0) {
  return static_cast<std::byte*>(matrix.data) +
         (row * matrix.stride + column) * size_of(matrix.dtype);
}

}  // namespace jq::cpu
