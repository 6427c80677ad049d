// What the fused quantisers compute before they quantise.
#pragma once

#include "cpu/kernels/formats.h"

namespace jq::cpu {
namespace {

// Within one ulp, wherever adding the result to 1 would show it.
Floats exponential(Floats x) {
  constexpr float kLog2High = 0x1.62e4p-1f, kLog2Low = 0x1.7f7d1cp-20f;
  x = minimum(maximum(x, splat(-80.0f)), splat(89.0f));
  const Ints power = nearest_int(x * 0x1.715476p0f);
  const Floats rest = x - to_floats(power) * kLog2High - to_floats(power) * kLog2Low;
  Floats series = splat(1.0f / 5040);
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2}) {
    series = series * rest + term;
  }
  // In two steps, since 2^128 is no float.
  return (1.0f + (rest + rest * rest * series)) * 2.0f * Floats((power + 126) << 23);
}

// Each activation is gate * sigmoid(this).
Floats sigmoid_argument(Activation activation, Floats gate) {
  switch (activation) {
    case Activation::kSilu: return gate;
    case Activation::kGeluTanh:
      return gate * (float(kGeluLinear) + float(kGeluCubic) * gate * gate);
  }
  __builtin_unreachable();
}

JQ_KERNEL void gated(Activation activation, const void* gates, const void* ups, DType dtype,
                     int64_t count, void* products) {
  with_float_type(dtype, [=]<class T>(T) {
    const T *gate = static_cast<const T*>(gates), *up = static_cast<const T*>(ups);
    T* out = static_cast<T*>(products);
    if constexpr (std::is_same_v<T, float>) {
      for_each_vector(0, count, [=](int64_t i, auto lanes) {
        const Floats value = load(gate + i, lanes);
        const Floats denominator = 1.0f + exponential(-sigmoid_argument(activation, value));
        store(value / denominator * load(up + i, lanes), out + i, lanes);
      });
    } else {
      const uint16_t* table = activation_table(activation, dtype);
      JQ_UNROLL for (int64_t i = 0; i < count; ++i) out[i] = T(table[uint16_t(gate[i])]);
      for_each_vector(0, count, [=](int64_t i, auto lanes) {
        store(load(out + i, lanes) * load(up + i, lanes), out + i, lanes);
      });
    }
  });
}

JQ_KERNEL void add(const void* x, const void* residual, DType dtype, int64_t count, void* out) {
  with_float_type(dtype, [=]<class T>(T) {
    const T *first = static_cast<const T*>(x), *second = static_cast<const T*>(residual);
    for_each_vector(0, count, [=](int64_t i, auto lanes) {
      store(load(first + i, lanes) + load(second + i, lanes), static_cast<T*>(out) + i, lanes);
    });
  });
}

// The sum is in float64, so that the width of the vectors hardly ever shows in the result.
template <class T>
float mean_square(const T* x, int64_t count) {
  using Doubles = double __attribute__((vector_size(sizeof(Floats))));
  using HalfFloats = float __attribute__((vector_size(sizeof(Halves))));
  Doubles low = {}, high = {};
  for_each_vector(0, count, [&](int64_t i, auto lanes) {
    const Floats values = load(x + i, lanes);
    const Ushorts squares = Ushorts(values * values);
    low += __builtin_convertvector(HalfFloats(low_half(squares)), Doubles);
    high += __builtin_convertvector(HalfFloats(high_half(squares)), Doubles);
  });
  double total = 0;
  for (int lane = 0; lane < kLanes / 2; ++lane) total += low[lane] + high[lane];
  return float(total) / float(count);
}

JQ_KERNEL void rms_norm(const void* values, const float* weight, float eps, DType dtype,
                        int64_t count, void* out) {
  with_float_type(dtype, [=]<class T>(T type) {
    const T* x = static_cast<const T*>(values);
    const float inverse_rms = 1.0f / std::sqrt(mean_square(x, count) + eps);
    for_each_vector(0, count, [=](int64_t i, auto lanes) {
      const Floats normed = round_like(type, load(x + i, lanes) * inverse_rms);
      store(normed * load(weight + i, lanes), static_cast<T*>(out) + i, lanes);
    });
  });
}

}  // namespace
}  // namespace jq::cpu
