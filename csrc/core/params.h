// What each kernel is given. The functions in csrc/ops fill these in, and vouch for every size.
#pragma once

#include "core/grouping.h"
#include "core/rules.h"
#include "core/types.h"

namespace jq {

// What computes the values that are quantised.
enum class Producer : uint8_t { kPlain, kSiluMul, kRmsNorm, kAddRmsNorm };

JQ_INLINE constexpr bool has_two_inputs(Producer producer) {
  return producer == Producer::kSiluMul || producer == Producer::kAddRmsNorm;
}

JQ_INLINE constexpr bool normalises(Producer producer) {
  return producer == Producer::kRmsNorm || producer == Producer::kAddRmsNorm;
}

// What a group's scaler is made from: a scale and zero point if it is static, and else a range.
struct Known {
  float scale;
  int32_t zero_point;
  Range range;
};

struct QuantizeParams {
  Producer producer;
  Rule rule;
  int64_t rows, columns;  // of the codes
  Grouping grouping;
  bool transposed;  // `x` is [columns, rows]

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
  JQ_INLINE Known known(int64_t group) const {
    if (is_static(rule)) return {scale[group], zero_point ? zero_point[group] : 0};
    return {.range = {given_low ? given_low[group] : 0.0f, given_high[group]}};
  }

  JQ_INLINE Scaler scaler(const Known& known) const {
    if (is_static(rule)) return static_scaler(known.scale, known.zero_point);
    return dynamic_scaler(rule, known.range, amax_bounds());
  }

  JQ_INLINE Scaler known_scaler(int64_t group) const { return scaler(known(group)); }
};

struct DequantizeParams {
  int64_t rows, columns;
  Grouping grouping;
  Matrix codes;
  const float* scale;
  const int32_t* zero_point;
  Matrix out;
};

// Picks one matrix of a stack by an index that lives on the device.
struct StackIndex {
  const void* index = nullptr;
  DType dtype = DType::kInt32;
  int64_t size = 1;

  JQ_INLINE int64_t read() const {
    if (!index) return 0;
    const int64_t value = dtype == DType::kInt64 ? *static_cast<const int64_t*>(index)
                                                 : *static_cast<const int32_t*>(index);
    return value < 0 ? 0 : value < size ? value : size - 1;
  }
};

// One value for each row, or each block, of each matrix in a stack. A stride of 0 shares values.
template <class T>
struct Table {
  const T* data = nullptr;
  int64_t row_stride = 0;
  int64_t matrix_stride = 0;

  JQ_INLINE const T* at(int64_t row, int64_t matrix = 0) const {
    return data + matrix * matrix_stride + row * row_stride;
  }
};

inline constexpr int kScaleBlock = 128;           // the side of a block with one scale
inline constexpr int kOperandAlignment = 16;      // of the rows that tensor cores are fed from
inline constexpr int64_t kMaxInt8Depth = 131071;  // 128 * 128 * K must fit in an int32

// A weight that is packed for the CPU is padded to multiples of these; see cpu/panels.h.
inline constexpr int kPanelWidth = 64;
inline constexpr int kPanelDepthMultiple = 64;

// out[m, n] = (a[m, :] . b[n, :] - a_zero_point[m] * b_sums[n]) * a_scale[m] * b_scale[n] + bias[n]
struct MatmulParams {
  int64_t m, n, k;
  Matrix a, b;
  int64_t b_matrix_stride;
  StackIndex stack;

  bool block_scaled;  // a row of each scale table then holds one entry for each 128 of K
  bool fast_accum;
  Table<float> a_scale, b_scale;
  Table<int32_t> a_zero_point, b_sums;
  FloatVector bias;
  Matrix out;

  bool b_is_ready;  // the kernel just before this product writes neither `b` nor the index
  Matrix a_scratch, b_scratch;  // room for an aligned copy of an operand that needs one
};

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
