// One warpgroup's sums for one tile, over the stages of a pipeline.
//
// While a warpgroup waits for its product, the tensor cores go on to another warpgroup's. So all
// that can be done before the wait is done there, to be ready when they come back.
#pragma once

#include "cuda/matmul/pipeline.cuh"
#include "cuda/matmul/warp_tiling.cuh"

namespace jq::cuda {

// `kRegisters` is how many a thread has.
template <Math kMath, class Tiling, class Ring, int kRegisters>
class MainLoop {
 public:
  using Pipe = Pipeline<Tiling::kM, Tiling::kN>;
  using Totals = SumOf<kMath>[Tiling::kSums];

  // `scales` is null unless the product is block-scaled.
  __device__ MainLoop(Pipe& pipeline, const Ring* scales, int warp)
      : pipeline_(pipeline), scales_(scales), first_(Tiling::first_place(warp)) {
    const auto& [a, b] = pipeline.first_stage();
    const int row = warp / 4 * kWarpgroupRows;
    rows_ = tile_address(Tiling::kSwapped ? b[row] : a[row]);
    columns_ = tile_address(Tiling::kSwapped ? a[0] : b[0]);
  }

  // `steps` is at least 1.
  __device__ __forceinline__ void run(int steps, Totals& totals) {
    if constexpr (kMath == Math::kInt8 || kMath == Math::kFp8Fast) {
      accumulate(steps, totals);
    } else {
#pragma unroll
      for (float& total : totals) total = 0.0f;
#pragma unroll 1
      do promote_step(totals);
      while (--steps);
    }
  }

 private:
  static constexpr int kWidth = Tiling::kWidth;
  // A product of middling width is too short to hide the work between two of them, so a second is
  // kept in flight. That holds a stage longer, which the narrowest cannot afford.
  static constexpr bool kTwoInFlight = kWidth >= 64 && kWidth <= 128;
  static constexpr int kOtherRegisters = 24;  // than sums and factors

  struct Step {
    int stage;
    unsigned position;
    uint32_t rows, columns;
  };

  __device__ __forceinline__ Step take_step() {
    const uint32_t offset = pipeline_.index() * (sizeof(typename Pipe::Stage) / kAddressUnit);
    if (!filled_) pipeline_.wait_until_filled();
    return {pipeline_.index(), pipeline_.position(), rows_ + offset, columns_ + offset};
  }

  __device__ __forceinline__ void look_ahead() {
    pipeline_.advance();
    filled_ = pipeline_.is_filled();
  }

  // The sums stay in the tensor cores' accumulator.
  __device__ __forceinline__ void accumulate(int steps, Totals& totals) {
    int last_stage = 0;
#pragma unroll 1
    for (int i = 0; i == 0 || i < steps; ++i) {
      const Step step = take_step();
      start_product(step.rows, step.columns, totals, i > 0);
      if constexpr (kTwoInFlight) {
        cute::warpgroup_wait<1>();
        if (i > 0) pipeline_.release(last_stage);
        last_stage = step.stage;
        look_ahead();
      } else {
        look_ahead();
        wait_for_product(totals);
        pipeline_.release(step.stage);
      }
    }
    if constexpr (kTwoInFlight) {
      wait_for_product(totals);
      pipeline_.release(last_stage);
    }
  }

  // `kPartial` registers hold partial sums.
  template <int kPartial>
  __device__ __forceinline__ auto factors(const Step& step) const {
    if constexpr (kMath == Math::kFp8Block) {
      return scales_->template factors<kRegisters - Tiling::kSums - kPartial - kOtherRegisters>(
          step.position, first_);
    } else {
      return [](int) { return 1.0f; };
    }
  }

  template <int kCount, class Factors>
  __device__ __forceinline__ static void promote(const float (&partial)[kCount], int first,
                                                 Factors factor, Totals& totals) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      totals[first + i] = fmaf(partial[i], factor(first + i), totals[first + i]);
    }
  }

  __device__ __forceinline__ void promote_step(Totals& totals) {
    // Totals and partial sums share the registers, so the widest tiles go in halves.
    constexpr int kPiece = kWidth + kOtherRegisters > kRegisters ? kWidth / 2 : kWidth;
    const Step step = take_step();
    const auto factor = factors<kPiece / 2>(step);
#pragma unroll
    for (int first = 0; first < kWidth; first += kPiece) {
      const bool last = first + kPiece == kWidth;
      float partial[kPiece / 2];
      start_product(step.rows, step.columns + first * kTileDepth / kAddressUnit, partial, false);
      if (last) look_ahead();
      wait_for_product(partial);
      if (last) pipeline_.release(step.stage);
      promote(partial, first / 2, factor, totals);
    }
  }

  Pipe& pipeline_;
  const Ring* scales_;
  const Place first_;
  uint32_t rows_, columns_;  // wgmma's operands in the first stage
  bool filled_ = false;
};

}  // namespace jq::cuda
