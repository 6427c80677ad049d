#pragma once

#include "core/types.h"

namespace jq {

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

inline constexpr int kOperandAlignment = 16;      // of the rows that tensor cores are fed from
inline constexpr int64_t kMaxInt8Depth = 131071;  // 128 * 128 * K must fit in an int32

enum class Layout : uint8_t { kRows, kPanels };  // of a weight; cpu/panels.h describes the second

// Panels are padded to multiples of these.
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
  bool b_in_runs;  // with `block_scaled`: each row of `b` has scales of its own, as those of `a` do
  Table<float> a_scale, b_scale;
  Table<int32_t> a_zero_point, b_sums;
  FloatVector bias;
  Matrix out;

  bool b_is_ready;  // the kernel just before this product writes neither `b` nor the index
  Matrix a_scratch, b_scratch;  // room for an aligned copy of an operand that needs one

  Layout b_layout;  // the `stride` of panels is their padded K
  int cache_size;   // the most oneDNN primitives that are kept for this K

  // If it has a dtype: floats to multiply, which `out` must not overlap. `a` and `a_scale` are then
  // scratch, and may stay unwritten.
  Matrix x;
};

inline int64_t scales_in_a_row(const MatmulParams& p) {
  return p.block_scaled ? ceil_div<int64_t>(p.k, kScaleBlock) : 1;
}

// How many rows of `b` share a row of its scales.
inline int channels_per_scale(const MatmulParams& p) {
  return p.block_scaled && !p.b_in_runs ? kScaleBlock : 1;
}

}  // namespace jq
