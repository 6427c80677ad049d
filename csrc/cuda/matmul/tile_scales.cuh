// The scales and biases of a tile, which wait in shared memory for the end of its main loop.
#pragma once

#include "cuda/matmul/epilogue.cuh"
#include "cuda/matmul/scheduler.cuh"
#include "cuda/matmul/warp_tiling.cuh"

namespace jq::cuda {

template <Math kMath, class Tiling>
class alignas(16) TileScales {
 public:
  // By `kThreads` threads, of which this is `thread`. The scales stay in registers until
  // `wait_for_room()` returns.
  template <int kThreads, class Product, class Wait>
  __device__ __forceinline__ void load(const Product& product, Tile tile, int layer, int thread,
                                       Wait wait_for_room) {
    constexpr int kDown = ceil_div(kM, kThreads), kAcross = ceil_div(kN, kThreads);
    const int matrix = MatrixChoice{layer, tile.expert}.in_tables(product);
    RowScale rows[kDown];
    ColumnScale columns[kAcross];
    int32_t sums[kAcross];
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      rows[i] = row_scale(product, tile.rows.origin + i * kThreads + thread, tile.expert);
    }
#pragma unroll
    for (int i = 0; i < kAcross; ++i) {
      const int own = min(i * kThreads + thread, kN - 1);
      const MatmulParams& part = product.parts[Tiling::kParts > 1 ? own / Tiling::kPartColumns : 0];
      const int column = tile.columns.origin + own % Tiling::kPartColumns;
      if (kInt8) sums[i] = column_sum(part, column, matrix);
      columns[i] = column_scale(part, column, matrix, tile.expert);
    }
    wait_for_room();
#pragma unroll
    for (int i = 0, own = thread; i < kDown; ++i, own += kThreads) {
      if (own >= kM) break;
      rows_[own] = rows[i].scale;
      if (kInt8) zero_points_[own] = rows[i].zero_point;
    }
#pragma unroll
    for (int i = 0, own = thread; i < kAcross; ++i, own += kThreads) {
      if (own >= kN) break;
      columns_[own] = columns[i];
      if (kInt8) column_sums_[own] = sums[i];
    }
  }

  // The results from `kCount` sums, from sum `begin` on, of the thread whose first lies at `first`.
  template <int kCount>
  __device__ __forceinline__ void apply(const SumOf<kMath> (&sums)[Tiling::kSums], int begin,
                                        Place first, bool has_zero_points,
                                        float (&values)[kCount]) const {
    const auto row = [&](const auto& table, int i) {
      return entry<Tiling::kSwapped>(table + first.row, Tiling::offset(begin + i).row);
    };
    const auto column = [&](const auto& table, int i) {
      return entry<!Tiling::kSwapped>(table + first.column, Tiling::offset(begin + i).column);
    };
    if (kInt8 && has_zero_points) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const RowScale own = {.zero_point = row(zero_points_, i)};
        values[i] = remove_zero_point(sums[begin + i], own, column(column_sums_, i));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = to_float(sums[begin + i]);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = kMath == Math::kFp8Block
                      ? values[i] + column(columns_, i).bias
                      : finish(values[i], {row(rows_, i)}, column(columns_, i));
    }
  }

 private:
  static constexpr int kM = Tiling::kM, kN = Tiling::kN;
  static constexpr bool kInt8 = kMath == Math::kInt8;

  // Along wgmma's width a thread's sums come in pairs, whose entries one load fetches.
  template <bool kPaired, class T>
  __device__ __forceinline__ static T entry(const T* table, int index) {
    struct alignas(2 * sizeof(T)) Neighbours {
      T entries[2];
    };
    if (!kPaired) return table[index];
    const Neighbours both = reinterpret_cast<const Neighbours*>(table)[index / 2];
    return both.entries[index % 2];
  }

  ColumnScale columns_[kN];
  float rows_[kM];
  int32_t zero_points_[kInt8 ? kM : 2], column_sums_[kInt8 ? kN : 2];
};

}  // namespace jq::cuda
