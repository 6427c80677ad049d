// Quantises a product's few rows inside each of its blocks, while the weight is on its way. That
// takes less time than it takes a kernel to start after a quantiser.
#pragma once

#include <cutlass/arch/barrier.h>

#include "core/params/activations.h"
#include "cuda/matmul/pipeline.cuh"
#include "cuda/matmul/tiles.h"
#include "cuda/matmul/wgmma.cuh"
#include "cuda/quantize/encode.cuh"
#include "cuda/quantize/range.cuh"

namespace jq::cuda {

// The codes of the block's own steps of K stay in shared memory, as `PackedRows`. The scales go to
// the product's `a_scale`, where every block writes the same values.
template <Math kMath>
class FewRowQuantizer {
 public:
  using Maxima = int32_t[kQuantizingWarps];  // of each warp's magnitudes, as bits

  // By `kQuantizingWarps` warps, of which this is `warp`. Each row gets an equal team of them.
  __device__ FewRowQuantizer(const MatmulParams& p, int first_step, int steps, uint8_t* codes,
                             int warp)
      : p_(p),
        codes_(codes),
        warp_(warp),
        team_(kQuantizingWarps / int(p.m)),
        row_(warp / team_),
        first_column_((warp % team_ * kWarpSize + threadIdx.x % kWarpSize) * kChunk),
        begin_(first_step * kTileDepth),
        end_(begin_ + steps * kTileDepth) {}

  __device__ __forceinline__ void run(Maxima& maxima) const {
    p_.x.dtype == DType::kFloat16 ? run_as<half>(maxima) : run_as<bfloat16>(maxima);
    cutlass::arch::fence_view_async_shared();
    meet_quantizers();
  }

 private:
  static constexpr int kChunks = kQuantizedByWarp / kWarpSize / kChunk;

  __device__ static void meet_quantizers() { meet<kQuantizingWarps * kWarpSize>(kQuantizers); }

  __device__ Window<true> window(int chunk) const {
    return {first_column_ + chunk * team_ * kWarpSize * kChunk, 0, row_ < p_.m ? int(p_.k) : 0};
  }

  template <class T>
  __device__ __forceinline__ void run_as(Maxima& maxima) const {
    Chunk<T> x[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) x[i] = window(i).load(p_.x.row<T>(row_));
    const Range own = measure(x, [&](int i) { return window(i); }, true);
    const int32_t of_warp = Max::over_lanes(__float_as_int(own.high), kWarpSize);
    if (threadIdx.x % kWarpSize == 0) maxima[warp_] = of_warp;
    meet_quantizers();
    if (row_ >= p_.m) return;

    constexpr QuantizeParams kQuantizer = {.rule = activation_rule(kMath == Math::kInt8, false),
                                           .bounds = {float(kAmaxFloor), INFINITY}};
    const float largest = __int_as_float(Max::over_array(maxima + row_ * team_, team_));
    const Scaler scaler = kQuantizer.scaler_for({0.0f, largest});
    if (first_column_ == 0) *const_cast<float*>(p_.a_scale.at(row_)) = scaler.scale;
    with_encoder<T>(kQuantizer, scaler, [&](auto encode) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const int column = window(i).column;
        if (column < begin_ || column >= end_) continue;
        store_whole<Codes>(codes_ + PackedRows::offset(row_, column - begin_, p_.m),
                           encode(widen(x[i])));
      }
    });
  }

  const MatmulParams& p_;
  uint8_t* codes_;
  const int warp_, team_, row_;
  const int first_column_;  // of the lane
  const int begin_, end_;   // the block's columns
};

}  // namespace jq::cuda
