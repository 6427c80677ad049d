// The scales and biases of a tile, which two spare warps fetch into shared memory.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/matmul/epilogue.cuh"

namespace jq::cuda {

inline constexpr int kScaleLoaders = 2 * kWarpSize;

template <int kRows, int kColumns>
struct alignas(16) TileScales {
  ColumnScale columns[kColumns];
  int32_t column_sums[kColumns];
  RowScale rows[kRows];

  // The scales wait in registers until `wait_for_room()` returns.
  template <class Wait>
  __device__ __forceinline__ void load(const MatmulParams& p, int row, int column, int matrix,
                                       Wait wait_for_room) {
    constexpr int kDown = ceil_div(kRows, kScaleLoaders), kAcross = kColumns / kScaleLoaders;
    const auto own = [](int i) { return i * kScaleLoaders + int(threadIdx.x % kScaleLoaders); };
    RowScale own_rows[kDown];
    ColumnScale own_columns[kAcross];
    int32_t own_sums[kAcross];
#pragma unroll
    for (int i = 0; i < kDown; ++i) own_rows[i] = row_scale(p, row + own(i));
#pragma unroll
    for (int i = 0; i < kAcross; ++i) {
      own_sums[i] = column_sum(p, column + own(i), matrix);
      own_columns[i] = column_scale(p, column + own(i), matrix);
    }
    wait_for_room();
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      if (own(i) < kRows) rows[own(i)] = own_rows[i];
    }
#pragma unroll
    for (int i = 0; i < kAcross; ++i) {
      column_sums[own(i)] = own_sums[i];
      columns[own(i)] = own_columns[i];
    }
  }
};

}  // namespace jq::cuda
