// Turns untrusted operands into the views that kernels take.
#pragma once

#include <initializer_list>

#include "ops/call.h"

namespace jq {

using DTypes = std::initializer_list<DType>;

inline constexpr DTypes kFloats = {DType::kFloat32, DType::kFloat16, DType::kBfloat16};
inline constexpr DTypes kCodes = {DType::kInt8, DType::kFp8};

// Kernels count rows and columns in 32 bits, with room to round up to a tile.
inline constexpr int64_t kMaxExtent = (int64_t{1} << 31) - (1 << 20);

// Views an operand as rows: its last axis is contiguous, and the others fold into one stride.
Status as_matrix(const char* name, const Operand& operand, DTypes dtypes, Matrix& matrix);

// The same, for an operand whose folded shape is known.
Status as_matrix(const char* name, const Operand& operand, DTypes dtypes, int64_t rows,
                 int64_t columns, Matrix& matrix);

// The same, for an operand that is written.
Status as_output(const char* name, const Operand& operand, DTypes dtypes, int64_t rows,
                 int64_t columns, Matrix& matrix);

Status check_dense(const char* name, const Operand& operand, DTypes dtypes, int64_t size);

// Points at a contiguous operand of `size` elements, or at nothing if it is absent.
template <class T>
Status as_optional_pointer(const char* name, const Operand& operand, int64_t size, T*& pointer) {
  pointer = nullptr;
  if (!operand) return {};
  const DType dtype = std::is_floating_point_v<T> ? DType::kFloat32 : DType::kInt32;
  JQ_TRY(check_dense(name, operand, {dtype}, size));
  pointer = static_cast<T*>(operand->data);
  return {};
}

Status as_optional_vector(const char* name, const Operand& operand, int64_t size,
                          FloatVector& vector);

// Reads the options `group_rows` and `group_columns`, which `scale` must fit.
Status as_grouping(const Options& options, const Array& codes, const Operand& scale,
                   Grouping& grouping);

Status as_index(const Operand& index, int64_t matrices, StackIndex& stack);

// Without `index`, all the rows of `codes` are one matrix.
Status as_stack(const Operand& index, const Array& codes, StackIndex& stack, int64_t& rows);

}  // namespace jq
