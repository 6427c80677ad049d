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
// `kPairsSteps` spends registers on a second set of partial sums.
//
// While a warpgroup waits for its product, the tensor cores go on to another warpgroup's. So all
// that can be done before the wait is done there, to be ready when they come back.
template <Math kMath, int kWidth, class Pipeline, bool kPairsSteps, class View>
class MainLoop {
 public:
  using Totals = SumOf<kMath>[kWidth / 2];

  __device__ MainLoop(Pipeline& pipeline, const View& view, Totals& totals)
      : pipeline_(pipeline), view_(view), totals_(totals) {}

  __device__ __forceinline__ void run(int steps) {
#pragma unroll
    for (auto& total : totals_) total = 0;

    if constexpr (kMath == Math::kInt8 || kMath == Math::kFp8Fast) {
#pragma unroll 1
      for (; steps > 0; --steps) accumulate_step();
    } else {
      if constexpr (kPairsSteps) {
#pragma unroll 1
        for (; steps > 1; steps -= 2) promote_two_steps();
      }
#pragma unroll 1
      for (; steps > 0; --steps) promote_step();
    }
  }

 private:
  struct Step {
    int stage;
    uint32_t rows, columns;
  };

  __device__ __forceinline__ Step take_step() {
    const Step step = {pipeline_.stage(),
                       cute::cast_smem_ptr_to_uint(view_.rows(pipeline_.tiles())),
                       cute::cast_smem_ptr_to_uint(view_.columns(pipeline_.tiles()))};
    if (!filled_) pipeline_.wait_until_filled();
    return step;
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
  __device__ __forceinline__ void promote(const float (&partial)[kCount], int first,
                                          Factors factor) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals_[first + i] += partial[i] * factor(first + i);
  }

  __device__ __forceinline__ void accumulate_step() {
    const Step step = take_step();
    start_product(step.rows, step.columns, totals_, true);
    look_ahead();
    wait_for_product(totals_);
    pipeline_.release(step.stage);
  }

  // Totals and partial sums share the registers, so the widest tile goes in halves.
  __device__ __forceinline__ void promote_step() {
    constexpr int kPartWidth = kWidth == 256 ? 128 : kWidth;
    const Step step = take_step();
    const auto factor = factors();
#pragma unroll
    for (int first = 0; first < kWidth; first += kPartWidth) {
      const bool last = first + kPartWidth == kWidth;
      float partial[kPartWidth / 2];
      start_product(step.rows, step.columns + first * kTileDepth, partial, false);
      if (last) look_ahead();
      wait_for_product(partial);
      if (last) pipeline_.release(step.stage);
      promote(partial, first / 2, factor);
    }
  }

  // Where registers allow, one step's sums are promoted while the next one's are computed.
  __device__ __forceinline__ void promote_two_steps() {
    float early_sums[kWidth / 2], late_sums[kWidth / 2];
    const Step early = take_step();
    const auto early_factor = factors();
    start_product(early.rows, early.columns, early_sums, false);
    look_ahead();
    const Step late = take_step();
    const auto late_factor = factors();
    start_product(late.rows, late.columns, late_sums, false);

    wait_for_product<1>(early_sums);
    pipeline_.release(early.stage);
    promote(early_sums, 0, early_factor);
    look_ahead();
    wait_for_product(late_sums);
    pipeline_.release(late.stage);
    promote(late_sums, 0, late_factor);
  }

  Pipeline& pipeline_;
  const View& view_;
  Totals& totals_;
  bool filled_ = false;
};

template <Math kMath, int kWidth, bool kPairsSteps, class Pipeline, class View>
__device__ __forceinline__ void multiply(Pipeline& pipeline, int steps, const View& view,
                                         SumOf<kMath> (&totals)[kWidth / 2]) {
  MainLoop<kMath, kWidth, Pipeline, kPairsSteps, View>(pipeline, view, totals).run(steps);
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
