#pragma once

#include "core/rules.h"

namespace jq {

// Says which scale serves each element. The rows of an array form one or more matrices, each cut
// into groups of `group_rows` x `group_columns`; scales are numbered in row-major order.
struct Grouping {
  int64_t matrix_rows = 1;
  int64_t group_rows = 1;
  int64_t group_columns = 1;
  int64_t groups_down = 1;  // in one matrix
  int64_t groups_across = 1;
  int64_t count = 1;  // in the whole array

  // There are fewer than 2^31 rows and columns, and a 32-bit division is much the cheaper.
  JQ_INLINE int64_t first_group_of_row(int64_t row) const {
    if (group_rows == 1) return row * groups_across;
    if (count == groups_across) return 0;
    const uint32_t matrix = uint32_t(row) / uint32_t(matrix_rows);
    const uint32_t band = uint32_t(row - matrix * matrix_rows) / uint32_t(group_rows);
    return (matrix * groups_down + band) * groups_across;
  }

  JQ_INLINE int64_t group_of_column(int64_t column) const {
    return groups_across == 1 ? 0 : uint32_t(column) / uint32_t(group_columns);
  }
};

// What computes the values that are quantised.
enum class Producer : uint8_t { kPlain, kSiluMul, kRmsNorm, kAddRmsNorm };

JQ_INLINE constexpr bool has_two_inputs(Producer producer) {
  return producer == Producer::kSiluMul || producer == Producer::kAddRmsNorm;
}

JQ_INLINE constexpr bool normalises(Producer producer) {
  return producer == Producer::kRmsNorm || producer == Producer::kAddRmsNorm;
}

// What a group's scaler is made from: a scale and zero point if it is static, and else a range.
struct ScalerInputs {
  float scale;
  int32_t zero_point;
  Range range;
};

struct QuantizeParams {
  Producer producer;
  Rule rule;
  int64_t rows, columns;  // of the codes
  Grouping grouping;
  bool transposed;    // each matrix of `x` is [columns, grouping.matrix_rows]
  bool power_of_two;  // rounds a dynamic fp8 scale up

  Matrix x;
  Matrix second;       // SiLU's `up`, or the residual
  FloatVector weight;  // of the RMS norm
  float eps;

  const float* amax_limit;  // on the device; when absent, `bounds.limit` serves
  AmaxBounds bounds;
  const float* given_low;  // ranges measured elsewhere, one for each group
  const float* given_high;

  Matrix codes;
  Matrix sum;    // x + residual
  float* scale;  // read by a static rule and written by a dynamic one, like `zero_point`
  int32_t* zero_point;

  JQ_INLINE AmaxBounds amax_bounds() const {
    return {bounds.floor, amax_limit ? *amax_limit : bounds.limit};
  }

  JQ_INLINE bool measures() const { return !is_static(rule) && !given_high; }

  JQ_INLINE void store_scaler(int64_t group, Scaler scaler) const {
    scale[group] = scaler.scale;
    if (zero_point) zero_point[group] = scaler.zero_point;
  }

  // For a group whose scale, or whose range, is already in memory.
  JQ_INLINE ScalerInputs load_scaler_inputs(int64_t group) const {
    if (is_static(rule)) return {scale[group], zero_point ? zero_point[group] : 0};
    return {.range = {given_low ? given_low[group] : 0.0f, given_high[group]}};
  }

  JQ_INLINE Scaler scaler_for(Range range) const {
    return dynamic_scaler(rule, range, amax_bounds(), power_of_two);
  }

  JQ_INLINE Scaler scaler(const ScalerInputs& inputs) const {
    if (is_static(rule)) return static_scaler(inputs.scale, inputs.zero_point);
    return scaler_for(inputs.range);
  }

  JQ_INLINE Scaler load_scaler(int64_t group) const { return scaler(load_scaler_inputs(group)); }
};

struct DequantizeParams {
  int64_t rows, columns;
  Grouping grouping;
  Matrix codes;
  const float* scale;
  const int32_t* zero_point;
  Matrix out;
};

}  // namespace jq
