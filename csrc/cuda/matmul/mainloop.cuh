// The main loop of both Hopper kernels.
#pragma once

#include "cuda/matmul/pipeline.cuh"
#include "cuda/matmul/wgmma.cuh"

namespace jq::cuda {

// One warpgroup's 64 x `kWidth` sums, over the stages of a pipeline.
//
// A `View` says which operand lies along which side: `rows(tiles)` and `columns(tiles)` are the
// warpgroup's operands, and `factors(scales)(i)` is the block scale of sum i.
//
// While a warpgroup waits for its product, the tensor cores go on to another warpgroup's. So all
// that can be done before the wait is done there, to be ready when they come back.
template <Math kMath, int kWidth, class Pipeline, class View>
class MainLoop {
 public:
  using Totals = SumOf<kMath>[kWidth / 2];

  __device__ MainLoop(Pipeline& pipeline, const View& view, Totals& totals)
      : pipeline_(pipeline),
        view_(view),
        totals_(totals),
        rows_(tile_address(view.rows(pipeline.tiles(0)))),
        columns_(tile_address(view.columns(pipeline.tiles(0)))) {}

  // `steps` is at least 1. `overlapped()` is called while the first product runs. `kPairsSteps`
  // spends registers on a second set of partial sums.
  template <bool kPairsSteps, class Overlapped>
  __device__ __forceinline__ void run(int steps, Overlapped overlapped) {
    if constexpr (kPairsSteps) {
      steps % 2 ? step<true>(overlapped) : two_steps<true>(overlapped);
#pragma unroll 1
      for (steps = (steps - 1) / 2; steps > 0; --steps) two_steps<false>(overlapped);
    } else {
      step<true>(overlapped);
#pragma unroll 1
      for (--steps; steps > 0; --steps) step<false>(overlapped);
    }
  }

 private:
  struct Step {
    int stage;
    uint32_t rows, columns;
  };

  __device__ __forceinline__ Step take_step() {
    const uint32_t offset = pipeline_.stage() * (sizeof(typename Pipeline::Tiles) / kAddressUnit);
    if (!filled_) pipeline_.wait_until_filled();
    return {pipeline_.stage(), rows_ + offset, columns_ + offset};
  }

  __device__ __forceinline__ void look_ahead() {
    pipeline_.advance();
    filled_ = pipeline_.is_filled();
  }

  __device__ __forceinline__ auto factors() const {
    if constexpr (kMath == Math::kFp8Block) {
      return view_.factors(pipeline_.scales());
    } else {
      return [](int) { return 1.0f; };
    }
  }

  template <int kCount, class Factors>
  __device__ __forceinline__ void promote(const float (&partial)[kCount], int first, Factors factor,
                                          bool overwrite) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      totals_[first + i] =
          fmaf(partial[i], factor(first + i), overwrite ? 0.0f : totals_[first + i]);
    }
  }

  template <bool kFirst, class Overlapped>
  __device__ __forceinline__ void step(Overlapped overlapped) {
    const Step step = take_step();
    if constexpr (kMath == Math::kInt8 || kMath == Math::kFp8Fast) {
      start_product(step.rows, step.columns, totals_, !kFirst);
      if (kFirst) overlapped();
      look_ahead();
      wait_for_product(totals_);
      pipeline_.release(step.stage);
    } else {
      // Totals and partial sums share the registers, so the widest tile goes in halves.
      constexpr int kPart = kWidth == 256 ? 128 : kWidth;
      const auto factor = factors();
#pragma unroll
      for (int first = 0; first < kWidth; first += kPart) {
        const bool last = first + kPart == kWidth;
        float partial[kPart / 2];
        start_product(step.rows, step.columns + first * kTileDepth / kAddressUnit, partial, false);
        if (kFirst && first == 0) overlapped();
        if (last) look_ahead();
        wait_for_product(partial);
        if (last) pipeline_.release(step.stage);
        promote(partial, first / 2, factor, kFirst);
      }
    }
  }

  // One step's sums are promoted while the next one's are computed.
  template <bool kFirst, class Overlapped>
  __device__ __forceinline__ void two_steps(Overlapped overlapped) {
    static_assert(kMath == Math::kFp8);
    float early_sums[kWidth / 2], late_sums[kWidth / 2];
    const Step early = take_step();
    start_product(early.rows, early.columns, early_sums, false);
    look_ahead();
    const Step late = take_step();
    start_product(late.rows, late.columns, late_sums, false);
    if (kFirst) overlapped();

    wait_for_product<1>(early_sums);
    pipeline_.release(early.stage);
    promote(early_sums, 0, factors(), kFirst);
    look_ahead();
    wait_for_product(late_sums);
    pipeline_.release(late.stage);
    promote(late_sums, 0, factors(), false);
  }

  Pipeline& pipeline_;
  const View& view_;
  Totals& totals_;
  const uint32_t rows_, columns_;  // in the first stage
  bool filled_ = false;
};

template <Math kMath, int kWidth, bool kPairsSteps, class Pipeline, class View, class Overlapped>
__device__ __forceinline__ void multiply(Pipeline& pipeline, int steps, const View& view,
                                         SumOf<kMath> (&totals)[kWidth / 2],
                                         Overlapped overlapped) {
  MainLoop<kMath, kWidth, Pipeline, View>(pipeline, view, totals)
      .template run<kPairsSteps>(steps, overlapped);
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
