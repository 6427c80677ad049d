// Operands, and the checks that turn them into the views that kernels take.
#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "core/params/quantize.h"
#include "core/status.h"

namespace jq {

// An empty array's other axes may have a product that does not fit. Every check refuses this one.
inline int64_t saturating_product(int64_t a, int64_t b) {
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? INT64_MAX : product;
}

// A borrowed array of any rank. `strides` counts elements, and is null for row-major order.
struct Array {
  void* data;
  DType dtype;
  std::span<const int64_t> shape;
  const int64_t* strides;
  bool is_ready = false;  // no kernel that may still be running writes it

  int rank() const { return int(shape.size()); }

  // The size of the axis `back` places from the end; an axis that the array lacks has size 1.
  int64_t size_from_end(int back) const { return back < rank() ? shape[rank() - 1 - back] : 1; }

  int64_t columns() const { return size_from_end(0); }
  int64_t rows() const { return size_without_last(1); }
  int64_t matrices() const { return size_without_last(2); }
  int64_t size() const { return size_without_last(0); }

 private:
  int64_t size_without_last(int axes) const {
    int64_t size = 1;
    for (int axis = 0; axis < rank() - axes; ++axis) size = saturating_product(size, shape[axis]);
    return size;
  }
};

// Empty if the call does not pass it.
struct Operand : std::optional<Array> {
  const char* name = nullptr;

  std::string error(const std::string& text) const { return name + (" " + text); }
};

using DTypes = std::initializer_list<DType>;

inline constexpr DTypes kFloats = {DType::kFloat32, DType::kFloat16, DType::kBfloat16};
inline constexpr DTypes kCodes = {DType::kInt8, DType::kFp8};

// Kernels count rows and columns in 32 bits, with room to round up to a tile.
inline constexpr int64_t kMaxExtent = (int64_t{1} << 31) - (1 << 20);

inline Status require(const Operand& operand) {
  return operand ? Status{} : invalid(operand.error("is missing"));
}

inline constexpr std::string_view kRuleNames[] = {"int8_static",  "int8_static_zero_point",
                                                  "int8_dynamic", "int8_dynamic_zero_point",
                                                  "fp8_static",   "fp8_tensor",
                                                  "fp8_row",      "fp8_group"};

// `names` are in the order of the enumeration.
template <class Enum>
Status as_choice(const char* option, std::string_view text, std::span<const std::string_view> names,
                 Enum& choice) {
  const auto found = std::ranges::find(names, text);
  JQ_REQUIRE(found != names.end(), "unknown " + std::string(option) + " " + std::string(text));
  choice = Enum(found - names.begin());
  return {};
}

// Views an operand as rows: its last axis is contiguous, and the others fold into one stride.
Status as_matrix(const Operand& operand, DTypes dtypes, Matrix& matrix);

// The same, for an operand whose folded shape is known.
Status as_matrix(const Operand& operand, DTypes dtypes, int64_t rows, int64_t columns,
                 Matrix& matrix);

// The same, for an operand that is written.
Status as_output(const Operand& operand, DTypes dtypes, int64_t rows, int64_t columns,
                 Matrix& matrix);

Status check_dense(const Operand& operand, DTypes dtypes, int64_t size);

// Points at a contiguous operand of `size` elements, or at nothing if it is absent.
template <class T>
Status as_optional_pointer(const Operand& operand, int64_t size, T*& pointer) {
  pointer = nullptr;
  if (!operand) return {};
  const DType dtype = std::is_floating_point_v<T> ? DType::kFloat32 : DType::kInt32;
  JQ_TRY(check_dense(operand, {dtype}, size));
  pointer = static_cast<T*>(operand->data);
  return {};
}

Status as_optional_vector(const Operand& operand, int64_t size, FloatVector& vector);

// `scale` must have an entry for each tile of `codes`. A side of -1 is the whole axis.
Status as_grouping(int64_t tile_rows, int64_t tile_columns, const Array& codes,
                   const Operand& scale, Grouping& grouping);

Status as_index(const Operand& index, int64_t matrices, StackIndex& stack);

// Without `index`, all the rows of `codes` are one matrix.
Status as_stack(const Operand& index, const Array& codes, StackIndex& stack, int64_t& rows);

}  // namespace jq
