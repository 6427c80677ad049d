// The three float dtypes, as types and as run-time tags.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "core/status.h"
#include "core/types.h"

namespace jq::cuda {

using bfloat16 = __nv_bfloat16;

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>  ? DType::kFloat32
                                  : std::is_same_v<T, half> ? DType::kFloat16
                                                            : DType::kBfloat16;

// Calls `visit` with a value of the type that `dtype` names.
template <class Visit>
auto with_float_type(DType dtype, Visit visit) {
  if (dtype == DType::kFloat32) return visit(float{});
  if (dtype == DType::kFloat16) return visit(half{});
  if (dtype == DType::kBfloat16) return visit(bfloat16{});
  no_kernel_for("dtype");
}

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Two 16-bit floats in one word.
template <class T>
using Pair = std::conditional_t<std::is_same_v<T, half>, half2, __nv_bfloat162>;

template <class T>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  if constexpr (std::is_same_v<T, half>) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

template <class T>
__device__ __forceinline__ float2 widen_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, half>) {
    return __half22float2(bit_cast<half2>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

__device__ __forceinline__ float load_float(FloatVector vector, int64_t index) {
  if (vector.dtype == DType::kFloat32) return static_cast<const float*>(vector.data)[index];
  const uint32_t bits = static_cast<const uint16_t*>(vector.data)[index];
  return vector.dtype == DType::kFloat16 ? widen_pair<half>(bits).x : widen_pair<bfloat16>(bits).x;
}

}  // namespace jq::cuda
