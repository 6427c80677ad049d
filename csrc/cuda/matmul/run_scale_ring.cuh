// `ScaleRing` for a product in which each row of `b` has its own scale at each step, as in `a`.
#pragma once

#include "cuda/matmul/scale_ring.cuh"

namespace jq::cuda {

template <class Tiling>
class alignas(16) RunScaleRing {
  static constexpr int kM = Tiling::kM, kN = Tiling::kN;
  static_assert(!Tiling::kSwapped && kN % 16 == 0);

 public:
  static constexpr int kBatch = 4, kSlots = 2 * kBatch;

  // A batch on its way through the registers of one warp. A lane has one step of every eighth row.
  class Batch {
   public:
    // Rows past the edge get a scale of 0.
    __device__ __forceinline__ void fetch(const SegmentedProduct& product, Tile tile, int layer,
                                          int first_step, int end_step) {
      const MatmulParams& p = product.parts[0];
      const int matrix = MatrixChoice{layer, tile.expert}.in_tables(product);
      const int step = min(first_step + lane() % kBatch, end_step - 1);
      fetch_side(p.a_scale, 0, tile.rows, step, a_);
      fetch_side(p.b_scale, matrix, tile.columns, step, b_);
    }

    __device__ __forceinline__ void store(RunScaleRing& ring, int half) const {
      float* slot = ring.slots_[half * kBatch + lane() % kBatch];
      // Of each 16 rows, a thread of the product has i and i + 8; of 16 columns, 2i and 2i + 1, and
      // those plus 8. They are made neighbours, so that one load fetches them.
      const int own = lane() / kBatch;
      float *rows = slot + 2 * own, *columns = slot + kM + own / 2 * 4 + own % 2;
#pragma unroll
      for (int i = 0; i < kM / kAtOnce; ++i) rows[i / 2 * 16 + i % 2] = a_[i];
#pragma unroll
      for (int i = 0; i < kN / kAtOnce; ++i) columns[i / 2 * 16 + i % 2 * 2] = b_[i];
    }

   private:
    static constexpr int kAtOnce = kWarpSize / kBatch;
    static_assert(kAtOnce == 8);

    __device__ static int lane() { return threadIdx.x % kWarpSize; }

    template <int kCount>
    __device__ __forceinline__ static void fetch_side(const Table<float>& table, int matrix,
                                                      Interval lines, int step,
                                                      float (&scales)[kCount]) {
      const int own = lane() / kBatch;
      const float* source = table.at(lines.origin + own, matrix) + step;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        scales[i] = load_scale(source, table.row_stride, i * kAtOnce, lines.end - own);
      }
    }

    float a_[kM / kAtOnce], b_[kN / kAtOnce];
  };

  // `factors(i)` is that of a thread's sum i in one step.
  template <int kRegisters>
  __device__ __forceinline__ auto factors(int index, Place first) const {
    constexpr int kEarly = std::clamp(kRegisters / 4, 1, kN / 16);
    const float* slot = slots_[index];
    const float2 a = reinterpret_cast<const float2*>(slot)[first.row / 16 * 8 + first.row % 8];
    const auto* columns = reinterpret_cast<const float4*>(slot + kM) + first.column / 2;
    float4 early[kEarly];
#pragma unroll
    for (int i = 0; i < kEarly; ++i) early[i] = columns[4 * i];
    return [=](int i) {
      const float4 b = i / 8 < kEarly ? early[i / 8] : columns[i / 8 * 4];
      return (i / 2 % 2 ? a.y : a.x) * (i / 4 % 2 ? (i % 2 ? b.w : b.z) : (i % 2 ? b.y : b.x));
    };
  }

 private:
  float slots_[kSlots][kM + kN + 4];  // the padding spreads a batch's writes over the banks
};

template <class Tiling, class Product>
using ScaleRingOf =
    std::conditional_t<kIsSegmented<Product>, RunScaleRing<Tiling>, ScaleRing<Tiling>>;

}  // namespace jq::cuda
