// Measures the range of a group: in a thread, over threads, and over blocks through memory.
#pragma once

#include "core/params/quantize.h"
#include "cuda/chunk.cuh"
#include "cuda/quantize/reduce.cuh"

namespace jq::cuda {

// Gives the positive NaN if either is a NaN.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ void include(Range& range, float value, bool symmetric) {
  range.high = max_or_nan(range.high, symmetric ? fabsf(value) : value);
  range.low = fminf(range.low, value);
}

// The range of a thread's chunks. `window_of(i)` says which elements of chunk i count.
template <class T, int kCount, class WindowOf>
__device__ __forceinline__ Range measure(const Chunk<T> (&chunks)[kCount], WindowOf window_of,
                                         bool symmetric) {
  Range range = empty_range();
  if constexpr (sizeof(T) == 2) {
    if (symmetric) {  // two at a time; what lies outside the windows is zero, and does no harm
      Pair<T> largest = bit_cast<Pair<T>>(0);
#pragma unroll
      for (int i = 0; i < kCount * Chunk<T>::kWords; ++i) {
        largest = __hmax2_nan(largest, __habs2(bit_cast<Pair<T>>(chunks[i / 4].words[i % 4])));
      }
      const float2 pair = widen_pair<T>(bit_cast<uint32_t>(largest));
      range.high = max_or_nan(pair.x, pair.y);
      return range;
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const auto window = window_of(i);
    if (!window.any()) continue;
    const Floats values = widen(chunks[i]);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      if (window.whole() || window.has(j)) include(range, values[j], symmetric);
    }
  }
  return range;
}

// Maps a float's bits to an integer of the same order, with the positive NaN on top, and back.
__device__ __forceinline__ int32_t flip_negatives(int32_t bits) {
  return bits < 0 ? bits ^ INT32_MAX : bits;
}

template <class Tag>
__device__ __forceinline__ float reduce_max(float value, Scope scope) {
  return __int_as_float(
      flip_negatives(reduce<Max, Tag>(flip_negatives(__float_as_int(value)), scope)));
}

struct HighEnd;
struct LowEnd;

__device__ __forceinline__ Range reduce(Range range, Scope scope, bool symmetric) {
  if (symmetric) {  // magnitudes are in the order of their bits
    return {0.0f, __int_as_float(reduce<Max, HighEnd>(__float_as_int(range.high), scope))};
  }
  return {-reduce_max<LowEnd>(-range.low, scope), reduce_max<HighEnd>(range.high, scope)};
}

// A group that spans blocks gathers its range where its scale and zero point will be, so it needs
// no other memory. Integer atomics on the floats' bits give the same result in any order.
__device__ __forceinline__ void merge_into_memory(const QuantizeParams& p, int64_t group,
                                                  Range range) {
  const int32_t high = __float_as_int(range.high), low = __float_as_int(range.low);
  if (high >= 0) {
    atomicMax(reinterpret_cast<int32_t*>(p.scale + group), high);
  } else {
    atomicMin(reinterpret_cast<uint32_t*>(p.scale + group), high);
  }
  if (!p.zero_point) return;
  if (low >= 0) {
    atomicMin(p.zero_point + group, low);
  } else {
    atomicMax(reinterpret_cast<uint32_t*>(p.zero_point + group), low);
  }
}

}  // namespace jq::cuda
