// Reductions whose result every thread receives. The order is fixed, so sums repeat exactly.
#pragma once

#include "cuda/cluster.cuh"
#include "cuda/launch.cuh"

namespace jq::cuda {

// The threads that reduce together: an aligned power of two within a warp, or else a whole
// one-dimensional block, and then perhaps all the blocks of its cluster.
struct Scope {
  bool within_warp;
  int threads, blocks;

  __device__ static Scope of(int threads, int blocks = 1) {
    return {threads <= kWarpSize, threads, blocks};
  }
  __device__ static Scope block() { return {false, int(blockDim.x), 1}; }
};

struct Sum {
  using Value = float;
  static constexpr float kIdentity = 0.0f;

  __device__ static float over_lanes(float value, int lanes) {
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      if (step < lanes) value += __shfl_xor_sync(kAllLanes, value, step);
    }
    return value;
  }

  // A binary tree over at most 16 values. A few loads are quicker than five shuffles.
  __device__ static float over_array(const float* values, int count) {
    const auto four_from = [=](int first) {
      const float4 four = *reinterpret_cast<const float4*>(values + first);
      return (four.x + (first + 1 < count ? four.y : 0.0f)) +
             ((first + 2 < count ? four.z : 0.0f) + (first + 3 < count ? four.w : 0.0f));
    };
    const float low = four_from(0) + (count > 4 ? four_from(4) : 0.0f);
    return count <= 8 ? low : low + (four_from(8) + (count > 12 ? four_from(12) : 0.0f));
  }
};

struct Max {
  using Value = int32_t;
  static constexpr int32_t kIdentity = INT32_MIN;

  __device__ static int32_t over_lanes(int32_t value, int lanes) {
    if (lanes == kWarpSize) return __reduce_max_sync(kAllLanes, value);
#pragma unroll
    for (int step = 1; step < kWarpSize / 2; step *= 2) {
      if (step >= lanes) break;
      value = max(value, __shfl_xor_sync(kAllLanes, value, step));
    }
    return value;
  }

  __device__ static int32_t over_array(const int32_t* values, int count) {
    return over_lanes(values[min(int(threadIdx.x % kWarpSize), count - 1)], kWarpSize);
  }
};

// `value` is already reduced over its warp. Each reduction in a kernel has a `Tag` of its own, and
// with it its own shared memory.
template <class Op, class Tag, class Value = typename Op::Value>
__device__ __forceinline__ Value reduce_over_warps(Value value, Scope scope) {
  __shared__ __align__(16) Value of_warp[kWarpSize];
  const int lane = threadIdx.x % kWarpSize;
  if (lane == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = Op::over_array(of_warp, unsigned(scope.threads) / kWarpSize);

#if __CUDA_ARCH__ >= 900
  if (scope.blocks > 1) {
    __shared__ Value of_block;
    if (threadIdx.x == 0) of_block = value;
    share_with_cluster();
    value = lane < scope.blocks ? in_block(of_block, lane) : Op::kIdentity;
    value = Op::over_lanes(value, kWarpSize);
    meet_cluster();
  }
#endif
  return value;
}

template <class Op, class Tag, class Value = typename Op::Value>
__device__ __forceinline__ Value reduce(Value value, Scope scope) {
  if (scope.within_warp) return Op::over_lanes(value, scope.threads);
  return reduce_over_warps<Op, Tag>(Op::over_lanes(value, kWarpSize), scope);
}

}  // namespace jq::cuda
