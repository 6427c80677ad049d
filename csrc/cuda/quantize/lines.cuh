// A thread's patch of 8 x 8 as eight lines, rows or columns, each of which has its own scale.
#pragma once

#include "cuda/quantize/encode.cuh"
#include "cuda/quantize/range.cuh"

namespace jq::cuda {

// Of each element in two words. A NaN wins, and is positive, so the bits are in the floats' order.
template <class T>
__device__ __forceinline__ uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
  if constexpr (sizeof(T) == 4) {
    return __float_as_uint(max_or_nan(fabsf(__uint_as_float(a)), fabsf(__uint_as_float(b))));
  } else {
    return bit_cast<uint32_t>(
        __hmax2_nan(__habs2(bit_cast<Pair<T>>(a)), __habs2(bit_cast<Pair<T>>(b))));
  }
}

template <class T>
__device__ __forceinline__ Chunk<T> column_maxima(const Chunk<T> (&patch)[kChunk]) {
  Chunk<T> maxima = patch[0];
#pragma unroll
  for (int i = 1; i < kChunk; ++i) {
#pragma unroll
    for (int j = 0; j < Chunk<T>::kWords; ++j) {
      maxima.words[j] = larger_magnitudes<T>(maxima.words[j], patch[i].words[j]);
    }
  }
  return maxima;
}

template <class T>
__device__ __forceinline__ Chunk<T> row_maxima(const Chunk<T> (&patch)[kChunk]) {
  const auto of_row = [&](int i) {
    uint32_t largest = patch[i].words[0];
#pragma unroll
    for (int j = 1; j < Chunk<T>::kWords; ++j) {
      largest = larger_magnitudes<T>(largest, patch[i].words[j]);
    }
    return largest;
  };
  Chunk<T> maxima;
#pragma unroll
  for (int i = 0; i < Chunk<T>::kWords; ++i) {
    if constexpr (sizeof(T) == 4) {
      maxima.words[i] = of_row(i);
    } else {
      const uint32_t upper = of_row(2 * i), lower = of_row(2 * i + 1);
      maxima.words[i] = larger_magnitudes<T>(__byte_perm(upper, lower, 0x5410),
                                             __byte_perm(upper, lower, 0x7632));
    }
  }
  return maxima;
}

// The largest of a line's partial maxima, which lie in shared memory.
template <class T, int kParts, int kChunks>
__device__ __forceinline__ float largest_of(const Chunk<T> (&parts)[kParts][kChunks], int line) {
  uint32_t largest = 0;
#pragma unroll
  for (const auto& part : parts) {
    largest = max(largest, uint32_t{reinterpret_cast<const Bits<T>*>(part)[line]});
  }
  return widen(Chunk<T>{largest})[0];
}

// A barrier over the block. It tells whether `ShortDivider` serves every thread's scaler.
__device__ __forceinline__ bool share_scalers(Scaler own) {
  return __syncthreads_and(is_moderate(own.scale) || own.gives_zeros());
}

// For a dynamic, symmetric rule. Unlike `with_encoder`, it branches once for all eight lines.
template <class T, class ScalerOf, class ValuesOf, class Store>
__device__ __forceinline__ void encode_lines(Rule rule, bool moderate, ScalerOf scaler_of,
                                             ValuesOf values_of, Store store) {
  const auto encode = [&]<class Format>(Format, auto make_scale) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const Scaler scaler = scaler_of(i);
      const Codes codes = encoder<Format>(make_scale(scaler))(values_of(i));
      store(i, scaler.gives_zeros() ? Codes{} : codes);
    }
  };
  const auto multiply = [](Scaler scaler) {
    return [=](float x) { return __fmul_rn(x, scaler.multiplier); };
  };
  if (rule != Rule::kFp8Row) {
    is_fp8(rule) ? encode(Fp8{}, multiply) : encode(Int8{}, multiply);
  } else if (sizeof(T) == 2 && moderate) {
    encode(Fp8{}, [](Scaler scaler) { return ShortDivider(scaler); });
  } else {
    encode(Fp8{}, [](Scaler scaler) { return CarefulDivider(scaler); });
  }
}

}  // namespace jq::cuda
