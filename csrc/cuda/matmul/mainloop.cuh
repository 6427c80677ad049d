// The main loop of both Hopper kernels.
#pragma once

#include "cuda/matmul/pipeline.cuh"
#include "cuda/matmul/wgmma.cuh"

namespace jq::cuda {

// Sums `steps` stages of the pipeline into one warpgroup's 64 x `kWidth` totals.
//
// `view` says which operand lies along which side. `view.rows(tiles)` and `view.columns(tiles)` are
// the warpgroup's operands, and `view.factors<kColumns>(scales, first_column)(i)` is the block
// scale of sum i.
//
// While a warpgroup waits for its product, the tensor cores go on to another warpgroup's. So all
// that can be done before the wait is done there, to be ready when they come back.
template <Math kMath, int kWidth, class Pipeline, class View>
__device__ __forceinline__ void multiply(Pipeline& pipeline, int steps, const View& view,
                                         SumOf<kMath> (&totals)[kWidth / 2], int deep = 0) {
  constexpr bool kPromotes = kMath == Math::kFp8 || kMath == Math::kFp8Block;
  // Totals and partial sums share the registers, so the widest tile is promoted in halves.
  constexpr int kPartWidth = kPromotes && kWidth == 256 ? 128 : kWidth;

#pragma unroll
  for (auto& total : totals) total = 0;

  if constexpr (!kPromotes) {
    if constexpr (kMath == Math::kFp8Fast) {  // TUNING
      int previous = 0;
#pragma unroll 1
      for (int step = 0; step < steps; ++step, pipeline.advance()) {
        pipeline.wait_until_filled();
        start_product(cute::cast_smem_ptr_to_uint(view.rows(pipeline.tiles())), cute::cast_smem_ptr_to_uint(view.columns(pipeline.tiles())), totals, true);
        cute::warpgroup_wait<1>();
        if (step) pipeline.release(previous);
        previous = pipeline.stage();
      }
      wait_for_product(totals);
      if (steps) pipeline.release(previous);
      return;
    }
  }

  bool filled = false;
#pragma unroll 1
  for (; steps > 0; --steps) {
    const int stage = pipeline.stage();
    const uint32_t rows = cute::cast_smem_ptr_to_uint(view.rows(pipeline.tiles()));
    const uint32_t columns = cute::cast_smem_ptr_to_uint(view.columns(pipeline.tiles()));
    if (!filled) pipeline.wait_until_filled();

    const auto end_step = [&](auto& sums) {
      pipeline.advance();
      filled = pipeline.is_filled();
      wait_for_product(sums);
      pipeline.release(stage);
    };

    if constexpr (!kPromotes) {
      start_product(rows, columns, totals, true);
      end_step(totals);
    } else {
#pragma unroll
      for (int first = 0; first < kWidth; first += kPartWidth) {
        float partial[kPartWidth / 2];
        start_product(rows, columns + first * kTileDepth, partial, false);
        const auto factor = [&] {
          if constexpr (kMath == Math::kFp8Block) {
            return view.template factors<kPartWidth>(pipeline.scales(), first);
          } else {
            return [](int) { return 1.0f; };
          }
        }();
        first + kPartWidth == kWidth ? end_step(partial) : wait_for_product(partial);
#pragma unroll
        for (int i = 0; i < kPartWidth / 2; ++i) totals[first / 2 + i] += partial[i] * factor(i);
      }
    }
  }
}

// Calls `visit` with a `std::integral_constant` for `math`.
template <class Visit>
Status with_math(Math math, Visit visit) {
  switch (math) {
    case Math::kInt8: return visit(std::integral_constant<Math, Math::kInt8>());
    case Math::kFp8: return visit(std::integral_constant<Math, Math::kFp8>());
    case Math::kFp8Fast: return visit(std::integral_constant<Math, Math::kFp8Fast>());
    default: return visit(std::integral_constant<Math, Math::kFp8Block>());
  }
}

}  // namespace jq::cuda
