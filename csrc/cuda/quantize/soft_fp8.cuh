// From float to E4M3, for Ampere, which has no instruction for it. The toolkit's fallback goes
// through double precision and branches, and is several times slower to compile.
#pragma once

#include <bit>

#include "core/rules.h"

namespace jq::cuda {

// Rounds to nearest even, and saturates. A NaN gives 0x7f.
JQ_INLINE constexpr uint32_t soft_fp8(float value) {
  const auto bits = [](float x) { return std::bit_cast<uint32_t>(x); };
  const uint32_t magnitude = bits(value) & 0x7fffffff;
  const uint32_t capped = magnitude < bits(kFp8Max) ? magnitude : bits(kFp8Max);
  const uint32_t exponent = capped < bits(0x1p-6f) ? bits(0x1p-6f) : capped & 0x7f800000;
  // Adding 2^20 times the leading power rounds to fp8's spacing, and counts steps in the low bits.
  const float sum = std::bit_cast<float>(capped) + std::bit_cast<float>(exponent + (20 << 23));
  const uint32_t code = (bits(sum) & 0xff) + (exponent >> 20) - ((127 - 6) << 3);
  return magnitude > 0x7f800000 ? 0x7f : code | (bits(value) >> 24 & 0x80);
}

static_assert(soft_fp8(-0.0f) == 0x80 && soft_fp8(0x1p-10f) == 0 && soft_fp8(0x3p-10f) == 2);
static_assert(soft_fp8(1.0625f) == 0x38 && soft_fp8(1.1875f) == 0x3a && soft_fp8(1.96875f) == 0x40);
static_assert(soft_fp8(500.0f) == 0x7e && soft_fp8(-INFINITY) == 0xfe && soft_fp8(NAN) == 0x7f);

}  // namespace jq::cuda
