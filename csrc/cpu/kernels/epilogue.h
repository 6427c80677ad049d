// Zero points, scales and bias, in the same order on every back end.
#pragma once

#include "cpu/kernels/formats.h"

namespace jq::cpu {
namespace {

// Each is exact until its one rounding to float32.
void subtract_zero_point(const int32_t* totals, int32_t zero_point, const int32_t* sums,
                         float* brackets) {
  constexpr int32_t kFitsFloat64 = 1 << 21;  // which, unlike int64, has vector conversions
  if (-kFitsFloat64 < zero_point && zero_point < kFitsFloat64) {
    for (int i = 0; i < kPanelWidth; ++i) brackets[i] = totals[i] - double(zero_point) * sums[i];
  } else {
    for (int i = 0; i < kPanelWidth; ++i) brackets[i] = totals[i] - int64_t{zero_point} * sums[i];
  }
}

JQ_KERNEL void finish(const Epilogue& e) {
  with_float_type(e.out.dtype, [&]<class T>(T) {
    for (int row = 0; row < e.rows; ++row) {
      const int32_t* totals = static_cast<const int32_t*>(e.totals) + row * kPanelWidth;
      const void* values = totals;
      float brackets[kPanelWidth];
      if (e.a_zero_point.data) {
        subtract_zero_point(totals, *e.a_zero_point.at(row), e.b_sums, brackets);
        values = brackets;
      }
      const bool integers = e.integers && !e.a_zero_point.data;
      const float a_scale = e.a_scale.data ? *e.a_scale.at(row) : 1.0f;
      T* out = e.out.row<T>(row);
      for_each_vector(0, e.columns, [&](int64_t i, auto lanes) {
        const Ints bits = load(static_cast<const int32_t*>(values) + i);
        const Floats scaled = (integers ? to_floats(bits) : Floats(bits)) * a_scale;
        store(fused_multiply_add(scaled, load(e.b_scale + i), load(e.bias + i)), out + i, lanes);
      });
    }
  });
}

}  // namespace
}  // namespace jq::cpu
