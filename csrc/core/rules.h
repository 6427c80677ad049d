// The scale rules of docs/numerics.md. Every back end makes its scales here, so they agree in
// every bit.
#pragma once

#include <cmath>
#include <cstring>

#include "core/types.h"

namespace jq {

enum class Rule : uint8_t {
  kInt8Static,
  kInt8StaticZeroPoint,
  kInt8Dynamic,
  kInt8DynamicZeroPoint,
  kFp8Static,
  kFp8Tensor,
  kFp8Row,
  kFp8Group,
};

inline constexpr float kFp8Max = 448.0f;
inline constexpr double kAmaxFloor = 1e-10;  // the default

JQ_INLINE constexpr DType code_dtype(Rule rule) {
  switch (rule) {
    case Rule::kInt8Static:
    case Rule::kInt8StaticZeroPoint:
    case Rule::kInt8Dynamic:
    case Rule::kInt8DynamicZeroPoint: return DType::kInt8;
    case Rule::kFp8Static:
    case Rule::kFp8Tensor:
    case Rule::kFp8Row:
    case Rule::kFp8Group: return DType::kFp8;
  }
  return DType::kOther;
}

JQ_INLINE constexpr bool is_fp8(Rule rule) { return code_dtype(rule) == DType::kFp8; }

JQ_INLINE constexpr bool is_static(Rule rule) {
  return rule == Rule::kInt8Static || rule == Rule::kInt8StaticZeroPoint ||
         rule == Rule::kFp8Static;
}

JQ_INLINE constexpr bool has_zero_point(Rule rule) {
  return rule == Rule::kInt8StaticZeroPoint || rule == Rule::kInt8DynamicZeroPoint;
}

// Whether a code comes from `x / scale`, and not from `x * multiplier`.
JQ_INLINE constexpr bool divides(Rule rule) {
  return rule == Rule::kInt8Static || rule == Rule::kFp8Row;
}

// What a dynamic scale is made from. A symmetric rule holds the largest magnitude in `high` and
// ignores `low`. A NaN in the group makes `high` NaN.
struct Range {
  float low;
  float high;
};

JQ_INLINE Range empty_range() { return {INFINITY, -INFINITY}; }

// Bounds on the largest magnitude. Only `Rule::kFp8Group` has a floor.
struct AmaxBounds {
  float floor;
  float limit;
};

// Turns the values of one group into codes.
struct Scaler {
  float scale;
  float multiplier;
  int32_t zero_point;

  JQ_INLINE bool gives_zeros() const { return fabsf(multiplier) == INFINITY; }
};

JQ_INLINE Scaler static_scaler(float scale, int32_t zero_point) {
  return {scale, 1.0f / scale, zero_point};
}

namespace detail {

// Processors differ in the NaN that arithmetic gives, so a NaN scale gets these bits.
JQ_INLINE Scaler nan_scaler() {
  const uint32_t bits = 0x7fc00000;
  float nan;
  memcpy(&nan, &bits, sizeof(nan));
  return {nan, nan, 0};
}

JQ_INLINE Scaler zero_point_scaler(Range range) {
  constexpr float kLargestZeroPoint = 1 << 24;
  float scale = (range.high - range.low) / 255.0f;
  float zero_point = rintf(-128.0f - range.low / scale);
  if (!(range.high > range.low && fabsf(zero_point) <= kLargestZeroPoint)) {
    range = {fminf(range.low, 0.0f), fmaxf(range.high, 0.0f)};
    scale = fabsf(range.high - range.low) / 255.0f;
    zero_point = rintf(-128.0f - range.low / scale);
  }
  Scaler scaler = static_scaler(scale, 0);
  if (!scaler.gives_zeros() && zero_point == zero_point) scaler.zero_point = int32_t(zero_point);
  return scaler;
}

// Zero and infinity stay as they are, and a subnormal becomes the smallest normal float.
JQ_INLINE float round_up_to_power_of_two(float scale) {
  uint32_t bits;
  memcpy(&bits, &scale, sizeof(bits));
  bits = (bits + 0x007fffff) & 0x7f800000;
  memcpy(&scale, &bits, sizeof(bits));
  return scale;
}

}  // namespace detail

JQ_INLINE Scaler dynamic_scaler(Rule rule, Range range, AmaxBounds bounds, bool power_of_two) {
  if (range.high != range.high || !(bounds.limit > 0.0f)) return detail::nan_scaler();
  if (rule == Rule::kInt8DynamicZeroPoint) return detail::zero_point_scaler(range);

  const float amax = fminf(fmaxf(range.high, 0.0f), bounds.limit);
  if (rule == Rule::kInt8Dynamic) return {amax / 127.0f, 127.0f / amax, 0};

  float scale = fmaxf(amax, rule == Rule::kFp8Group ? bounds.floor : 0.0f) / kFp8Max;
  scale = fmaxf(scale, rule == Rule::kFp8Row ? 1.0f / (kFp8Max * 512.0f) : 0.0f);
  return static_scaler(power_of_two ? detail::round_up_to_power_of_two(scale) : scale, 0);
}

}  // namespace jq
