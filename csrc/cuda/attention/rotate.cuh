#pragma once

#include "core/params/attention.h"
#include "cuda/floats.cuh"
#include "cuda/launch.cuh"

namespace jq::cuda::attention {

// One warp norms and rotates a query or a key. A lane holds a pair from each half.
template <class T, int kDim>
__device__ __forceinline__ void rotate(const DecodeAttentionParams& p, const T* row,
                                       const void* norm, void* rotated) {
  constexpr int kHalf = kDim / 4;  // in pairs
  const int pair = threadIdx.x % kHalf;
  const auto load = [](const void* pairs, int index) {
    return widen_pair<T>(static_cast<const uint32_t*>(pairs)[index]);
  };
  const float2 cos = reinterpret_cast<const float2*>(p.cos)[pair];
  const float2 sin = reinterpret_cast<const float2*>(p.sin)[pair];
  float2 a = load(row, pair), b = load(row, kHalf + pair);
  if (norm) {
    const float2 a_weight = load(norm, pair), b_weight = load(norm, kHalf + pair);
    float squares = a.x * a.x + a.y * a.y + b.x * b.x + b.y * b.y;
    for (int step = 1; step < kHalf; step *= 2)
      squares += __shfl_xor_sync(kAllLanes, squares, step);
    const float factor = rsqrtf(squares / kDim + p.eps);
    const auto normed = [&](float2 x, float2 weight) {
      x = widen_pair<T>(round_pair<T>(x.x * factor, x.y * factor));
      return widen_pair<T>(round_pair<T>(x.x * weight.x, x.y * weight.y));
    };
    a = normed(a, a_weight), b = normed(b, b_weight);
  }
  if (threadIdx.x % kWarpSize >= kHalf) return;
  auto* out = static_cast<uint32_t*>(rotated);
  out[pair] = round_pair<T>(a.x * cos.x - b.x * sin.x, a.y * cos.y - b.y * sin.y);
  out[kHalf + pair] = round_pair<T>(b.x * cos.x + a.x * sin.x, b.y * cos.y + a.y * sin.y);
}

}  // namespace jq::cuda::attention
