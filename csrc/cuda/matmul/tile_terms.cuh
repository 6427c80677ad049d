// The scales and biases of a tile, which two spare warps fetch into shared memory.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/matmul/epilogue.cuh"

namespace jq::cuda {

inline constexpr int kTermLoaders = 2 * kWarpSize;

template <int kRows, int kColumns>
struct alignas(16) TileTerms {
  ColumnTerms columns[kColumns];
  int32_t column_sums[kColumns];
  RowTerms rows[kRows];

  // The terms wait in registers until `wait_for_room()` returns.
  template <class Wait>
  __device__ __forceinline__ void load(const MatmulParams& p, int row, int column, int matrix,
                                       Wait wait_for_room) {
    constexpr int kDown = ceil_div(kRows, kTermLoaders), kAcross = kColumns / kTermLoaders;
    const auto own = [](int i) { return i * kTermLoaders + int(threadIdx.x % kTermLoaders); };
    RowTerms own_rows[kDown];
    ColumnTerms own_columns[kAcross];
    int32_t own_sums[kAcross];
#pragma unroll
    for (int i = 0; i < kDown; ++i) own_rows[i] = row_terms(p, row + own(i));
#pragma unroll
    for (int i = 0; i < kAcross; ++i) {
      own_sums[i] = column_sum(p, column + own(i), matrix);
      own_columns[i] = column_terms(p, column + own(i), matrix);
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
