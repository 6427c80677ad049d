// One warpgroup's sums for one tile, over the stages of a pipeline.
//
// While a warpgroup waits for its product, the tensor cores go on to another warpgroup's. So all
// that can be done before the wait is done there, to be ready when they come back.
#pragma once

#include "cuda/matmul/scale_turns.cuh"
#include "cuda/matmul/warp_tiling.cuh"

namespace jq::cuda {

// `kRegisters` is how many a thread has. With `kPacked`, `a` lies outside the stages, whole.
template <Math kMath, class Tiling, class Ring, int kRegisters, bool kPacked>
class MainLoop {
 public:
  using Pipe = Pipeline<Tiling::kM, Tiling::kN>;
  using Totals = SumOf<kMath>[Tiling::kSums];

  // `scales` is null unless the product is block-scaled.
  __device__ MainLoop(Pipe& pipeline, const Ring* scales, ScaleTurns turns, PackedRows packed,
                      int warp)
      : pipeline_(pipeline),
        scales_(scales),
        turns_(turns),
        packed_(packed),
        first_(Tiling::first_place(warp)) {
    const auto& [a, b] = pipeline.first_stage();
    const int row = warp / 4 * kWarpgroupRows;
    rows_ = tile_address(Tiling::kSwapped ? b[row] : a[row]);
    columns_ = tile_address(Tiling::kSwapped ? a[0] : b[0]);
  }

  // `steps` is at least 1.
  __device__ __forceinline__ void run(int steps, Totals& totals) {
    if constexpr (kPacked) columns_ = packed_.address;
    locate_step();
    if constexpr (kMath == Math::kInt8 || kMath == Math::kFp8Fast) {
      accumulate(steps, totals);
    } else {
#pragma unroll
      for (float& total : totals) total = 0.0f;
      if constexpr (kMath == Math::kFp8Block) {
#pragma unroll 1
        do {
          turns_.wait_until_filled();
          promote_steps(turns_.half() * Ring::kBatch, min(steps, Ring::kBatch), totals);
          turns_.release();
        } while ((steps -= Ring::kBatch) > 0);
      } else {
        promote_steps(0, steps, totals);
      }
    }
  }

 private:
  static constexpr int kWidth = Tiling::kWidth;
  // A product of middling width is too short to hide the work between two of them, so a second is
  // kept in flight. That holds a stage longer, which the narrowest cannot afford.
  static constexpr bool kTwoInFlight = kWidth >= 64 && kWidth <= 128;
  static constexpr int kOtherRegisters = 24;  // than sums and factors
  static constexpr int kFactorRegisters = kMath != Math::kFp8Block ? 0
                                          : Tiling::kSwapped       ? kWidth / 4 + 8
                                                                   : 8;
  // To keep a second product in flight, promoted sums need room for two sets of partial ones.
  static constexpr bool kInTurns =
      kWidth >= 48 && kWidth <= 128 &&
      3 * Tiling::kSums + kFactorRegisters + kOtherRegisters <= kRegisters;
  // Totals and partial sums share the registers, so the widest tiles go in halves.
  static constexpr int kPiece = kWidth + kOtherRegisters > kRegisters ? kWidth / 2 : kWidth;

  using Partial = float[kPiece / 2];

  struct Step {
    int stage;
    SwizzledRows rows;
    std::conditional_t<kPacked, PackedRows, SwizzledRows> columns;
  };

  // Done while the step before is multiplied, which the `asm` holds the compiler to.
  __device__ __forceinline__ void locate_step() {
    const uint32_t offset = pipeline_.index() * (sizeof(typename Pipe::Stage) / kAddressUnit);
    next_ = {pipeline_.index(), {rows_ + offset}};
    if constexpr (kPacked) {
      next_.columns = {columns_, packed_.rows};
      columns_ += packed_.rows * (kTileDepth / kAddressUnit);
    } else {
      next_.columns = {columns_ + offset};
    }
    asm volatile("" : "+r"(next_.rows.address), "+r"(next_.columns.address));
  }

  __device__ __forceinline__ Step take_step() const {
    if (!filled_) pipeline_.wait_until_filled();
    return next_;
  }

  __device__ __forceinline__ void look_ahead() {
    pipeline_.advance();
    filled_ = pipeline_.is_filled();
    locate_step();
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

  __device__ __forceinline__ auto factors(int slot) const {
    if constexpr (kMath == Math::kFp8Block) {
      constexpr int kPartial = kInTurns ? kWidth : kPiece / 2;
      return scales_->template factors<kRegisters - Tiling::kSums - kPartial - kOtherRegisters>(
          slot, first_);
    } else {
      return [](int) { return 1.0f; };
    }
  }

  template <class Factors>
  __device__ __forceinline__ static void promote(const Partial& partial, int first, Factors factor,
                                                 Totals& totals) {
#pragma unroll
    for (int i = 0; i < kPiece / 2; ++i) {
      totals[first + i] = fmaf(partial[i], factor(first + i), totals[first + i]);
    }
  }

  __device__ __forceinline__ void promote_step(int slot, Totals& totals) {
    const Step step = take_step();
    const auto factor = factors(slot);  // read after the product starts, they would queue behind it
#pragma unroll
    for (int first = 0; first < kWidth; first += kPiece) {
      const bool last = first + kPiece == kWidth;
      Partial partial;
      start_product(step.rows, step.columns.from_row(first), partial, false);
      if (last) look_ahead();
      wait_for_product(partial);
      if (last) pipeline_.release(step.stage);
      promote(partial, first / 2, factor, totals);
    }
  }

  // The steps' block scales, if any, lie in the ring from `slot` on.
  __device__ __forceinline__ void promote_steps(int slot, int steps, Totals& totals) {
    const int end = slot + steps;
    if constexpr (kInTurns) {
      promote_in_turns(slot, end, totals);
    } else {
#pragma unroll 1
      do promote_step(slot, totals);
      while (++slot < end);
    }
  }

  // Returns the step's stage.
  __device__ __forceinline__ int start_step(Partial& partial) {
    const Step step = take_step();
    start_product(step.rows, step.columns, partial, false);
    look_ahead();
    return step.stage;
  }

  // Promotes `partial`, which came from `stage`, after starting the next step into `other`.
  template <bool kLast>
  __device__ __forceinline__ void turn(int& stage, int slot, Partial& partial, Partial& other,
                                       Totals& totals) {
    const auto factor = factors(slot);
    const int done = stage;
    if (!kLast) stage = start_step(other);
    cute::warpgroup_wait<kLast ? 0 : 1>();
    pin(partial);
    pipeline_.release(done);
    promote(partial, 0, factor, totals);
    pin(totals);  // or the promotion is put off until `partial` is in use again
  }

  // Two sets of partial sums take turns: one is promoted while the other is multiplied.
  __device__ __forceinline__ void promote_in_turns(int slot, int end, Totals& totals) {
    Partial even, odd;
    int stage = start_step(even);
#pragma unroll 1
    for (; slot + 2 < end; slot += 2) {
      turn<false>(stage, slot, even, odd, totals);
      turn<false>(stage, slot + 1, odd, even, totals);
    }
    if (slot + 2 == end) {
      turn<false>(stage, slot, even, odd, totals);
      turn<true>(stage, slot + 1, odd, even, totals);
    } else {
      turn<true>(stage, slot, even, odd, totals);
    }
  }

  Pipe& pipeline_;
  const Ring* scales_;
  ScaleTurns turns_;
  const PackedRows packed_;
  const Place first_;
  uint32_t rows_, columns_;  // wgmma's operands in the first stage, or the next packed step
  Step next_;
  bool filled_ = false;
};

}  // namespace jq::cuda
