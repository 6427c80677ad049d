// All that the kernels include. It comes before the switch to a wider instruction set, so that no
// inline function which other files share is compiled for that set.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "cpu/kernels/kernels.h"
#include "cpu/prefetch.h"

static_assert(std::endian::native == std::endian::little);

#define JQ_UNROLL _Pragma("GCC unroll 16")
#define JQ_KERNEL __attribute__((flatten))

// `Halves` has as many lanes as `Floats`; the others have as many bytes.
#define JQ_DEFINE_VECTORS(bytes)                                \
  constexpr int kLanes = (bytes) / 4;                           \
  using Floats = float __attribute__((vector_size(bytes)));     \
  using Ints = int32_t __attribute__((vector_size(bytes)));     \
  using Uints = uint32_t __attribute__((vector_size(bytes)));   \
  using Shorts = int16_t __attribute__((vector_size(bytes)));   \
  using Ushorts = uint16_t __attribute__((vector_size(bytes))); \
  using Bytes = int8_t __attribute__((vector_size(bytes)));     \
  using Ubytes = uint8_t __attribute__((vector_size(bytes)));   \
  using Halves = uint16_t __attribute__((vector_size((bytes) / 2)))
