// The block scales of the steps in flight, in shared memory.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "cuda/launch.cuh"
#include "cuda/matmul/plan.h"

namespace jq::cuda {

inline constexpr int kScaleSpan = 64;  // a tile starts at a multiple of this many rows of `b`

// Scales are fetched for several steps at a time, because a row's lie together: one step alone
// would touch a cache line for every row.
template <int kM, int kN>
class alignas(16) ScaleRing {
 public:
  static constexpr int kBatch = 8, kSlots = 16;
  static_assert(kSlots >= kMaxStages + kBatch, "a batch would overwrite scales in use");
  static_assert(kN / kScaleSpan <= kWarpSize / kBatch);

  // Those of one step.
  struct Scales {
    const ScaleRing& ring;
    unsigned slot;

    __device__ float a(int row) const { return ring.a_[row][slot]; }
    __device__ float b(int span) const { return ring.b_[span][slot]; }
  };

  __device__ Scales at(unsigned position) const { return {*this, position % kSlots}; }

  // By a whole warp. Rows past the edge keep old scales; their results are never stored.
  __device__ void start_load(const MatmulParams& p, int a_row, int b_row, int matrix,
                             int first_step, int end_step, unsigned position) {
    // The warp's other work waits for these copies to be issued, so they are as few as can be.
    if ((first_step | end_step | position | p.a_scale.row_stride) % 4 == 0 &&
        is_aligned(p.a_scale.data, sizeof(float4))) {
      start_rows<float4>(p, a_row, first_step, end_step, position);
    } else {
      start_rows<float>(p, a_row, first_step, end_step, position);
    }
    const int span = lane() / kBatch, step = lane() % kBatch;
    if (span < kN / kScaleSpan && first_step + step < end_step) {
      const int block = min(b_row + span * kScaleSpan, int(p.n) - 1) / kScaleBlock;
      start_copy<float>(p.b_scale.at(block, matrix) + first_step + step,
                        &b_[span][(position + step) % kSlots]);
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  template <class Unit>
  __device__ static void start_copy(const float* source, float* target) {
    cute::SM80_CP_ASYNC_CACHEALWAYS<Unit>::copy(*reinterpret_cast<const Unit*>(source),
                                                *reinterpret_cast<Unit*>(target));
  }

  template <class Unit>
  __device__ void start_rows(const MatmulParams& p, int a_row, int first_step, int end_step,
                             unsigned position) {
    constexpr int kSteps = sizeof(Unit) / sizeof(float), kLanesPerRow = kBatch / kSteps;
    constexpr int kRowsAtOnce = kWarpSize / kLanesPerRow;
    const int step = lane() % kLanesPerRow * kSteps, first_row = lane() / kLanesPerRow;
    const int rows = first_step + step < end_step ? min(kM, int(p.m) - a_row) : 0;
    const float* source = p.a_scale.at(a_row + first_row) + first_step + step;
#pragma unroll 8
    for (int row = 0; row < kM; row += kRowsAtOnce) {
      if (first_row + row < rows) {
        start_copy<Unit>(source, &a_[first_row + row][(position + step) % kSlots]);
      }
      source += kRowsAtOnce * p.a_scale.row_stride;
    }
  }

  float a_[kM][kSlots + 4];  // the padding spreads a step's scales over the banks
  float b_[kN / kScaleSpan][kSlots];
};

}  // namespace jq::cuda
