// Rows of a cache as operands of mma.
#pragma once

#include "cuda/floats.cuh"

namespace jq::cuda::attention {

// sums += a * b, where `a` is 16 x 16 and `b` is 16 x 8.
template <class T>
__device__ __forceinline__ void multiply(float (&sums)[4], uint4 a, uint2 b) {
#define JQ_MMA(types)                                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types                    \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<T, half>) {
    JQ_MMA("f16.f16");
  } else {
    JQ_MMA("bf16.bf16");
  }
#undef JQ_MMA
}

// A row that `kLanes` lanes hold between them: each has every `kLanes`-th run of 8 values.
template <int kDim, int kLanes>
struct Row {
  static constexpr int kRuns = kDim / 8 / kLanes;
  uint32_t pairs[kRuns][4];

  __device__ __forceinline__ void load(const void* row, int lane) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const uint4 v = static_cast<const uint4*>(row)[run * kLanes + lane];
      pairs[run][0] = v.x, pairs[run][1] = v.y, pairs[run][2] = v.z, pairs[run][3] = v.w;
    }
  }
};

}  // namespace jq::cuda::attention
