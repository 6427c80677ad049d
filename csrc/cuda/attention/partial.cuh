#pragma once

#include <cuda_runtime.h>

namespace jq::cuda::attention {

// Four columns of a softmax over some positions. Scores are in powers of two.
struct Partial {
  float4 sums;
  float top, total;
};

inline constexpr float kNoScore = -1e30f;  // finite, so that the difference of two is 0

template <int kCount, class Get>
__device__ __forceinline__ Partial merge(Get get) {
  Partial parts[kCount], all = {{0, 0, 0, 0}, kNoScore, 0};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    parts[i] = get(i);
    all.top = fmaxf(all.top, parts[i].top);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float weight = exp2f(parts[i].top - all.top);
    all.total += weight * parts[i].total;
    all.sums.x += weight * parts[i].sums.x, all.sums.y += weight * parts[i].sums.y;
    all.sums.z += weight * parts[i].sums.z, all.sums.w += weight * parts[i].sums.w;
  }
  return all;
}

}  // namespace jq::cuda::attention
