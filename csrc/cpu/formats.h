// Conversions between float32 and the narrow formats, rounding to nearest even.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/rules.h"

namespace jq::cpu {

// A small IEEE-like format with these field widths, apart from its infinities and NaNs.
template <int kExponentBits, int kMantissaBits>
struct Minifloat {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = uint32_t(127 - kBias) << 23;
  static constexpr float kSmallestNormal = std::bit_cast<float>(kRebias + (1 << 23));
  // Adding this rounds a subnormal to the format's spacing, and leaves its bits at the low end.
  static constexpr float kSubnormalAnchor = kSmallestNormal * (1 << kShift);

  static uint32_t encode(float magnitude) {
    const uint32_t bits = std::bit_cast<uint32_t>(magnitude);
    const uint32_t half = (1 << (kShift - 1)) - 1 + (bits >> kShift & 1);
    const uint32_t subnormal = std::bit_cast<uint32_t>(magnitude + kSubnormalAnchor) -
                               std::bit_cast<uint32_t>(kSubnormalAnchor);
    return magnitude < kSmallestNormal ? subnormal : (bits - kRebias + half) >> kShift;
  }

  static float decode(uint32_t bits) {
    const float subnormal = float(int32_t(bits)) * (kSmallestNormal / (1 << kMantissaBits));
    return bits < (1 << kMantissaBits) ? subnormal
                                       : std::bit_cast<float>((bits << kShift) + kRebias);
  }
};

inline uint8_t to_fp8(float value) {
  if (std::isnan(value)) return 0x7f;
  return std::signbit(value) << 7 | Minifloat<4, 3>::encode(std::min(std::abs(value), kFp8Max));
}

inline float from_fp8(uint8_t code) {
  const float magnitude = (code & 0x7f) == 0x7f ? NAN : Minifloat<4, 3>::decode(code & 0x7f);
  return code & 0x80 ? -magnitude : magnitude;
}

inline uint16_t to_float16(float value) {
  if (std::isnan(value)) return 0x7fff;
  return std::signbit(value) << 15 | std::min(Minifloat<5, 10>::encode(std::abs(value)), 0x7c00u);
}

inline float from_float16(uint16_t bits) {
  const uint32_t rest = bits & 0x7fff;
  const float magnitude = rest < 0x7c00    ? Minifloat<5, 10>::decode(rest)
                          : rest == 0x7c00 ? INFINITY
                                           : NAN;
  return bits & 0x8000 ? -magnitude : magnitude;
}

inline uint16_t to_bfloat16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t(bits) << 16); }

inline float round_to(DType dtype, float value) {
  switch (dtype) {
    case DType::kFloat16: return from_float16(to_float16(value));
    case DType::kBfloat16: return from_bfloat16(to_bfloat16(value));
    default: return value;
  }
}

inline float load_float(const void* data, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::kFloat16: return from_float16(static_cast<const uint16_t*>(data)[index]);
    case DType::kBfloat16: return from_bfloat16(static_cast<const uint16_t*>(data)[index]);
    default: return static_cast<const float*>(data)[index];
  }
}

inline float load_float(const Matrix& matrix, int64_t row, int64_t column) {
  return load_float(matrix.data, matrix.dtype, row * matrix.stride + column);
}

inline void store_float(const Matrix& matrix, int64_t row, int64_t column, float value) {
  switch (matrix.dtype) {
    case DType::kFloat16: matrix.row<uint16_t>(row)[column] = to_float16(value); break;
    case DType::kBfloat16: matrix.row<uint16_t>(row)[column] = to_bfloat16(value); break;
    default: matrix.row<float>(row)[column] = value;
  }
}

}  // namespace jq::cpu
