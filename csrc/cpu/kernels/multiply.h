// The product of three rows or more and a slab of a panel.
#pragma once

#include "cpu/kernels/slab.h"

namespace jq::cpu {
namespace {

constexpr int kTileRows = 6;  // 12 sums, a strip, an activation and a product fill 16 registers

// Spreads the prefetches of the weights that come next over the work on those in hand.
class Lookahead {
 public:
  Lookahead(const std::byte* slab, int offset, int bytes, int steps)
      : next_(reinterpret_cast<uintptr_t>(slab) + offset),
        stride_(std::min(64, ceil_div(bytes, steps))) {}

  void step() {
    prefetch(reinterpret_cast<const void*>(next_));
    next_ += stride_;
  }

 private:
  uintptr_t next_, stride_;
};

// One strip of a slab, widened.
template <class T>
struct Strip {
  typename Run<T>::Vector vectors[2 * kVectorSlabDepth];
  int column;
  int64_t steps;
};

template <int kRows, class T>
JQ_KERNEL __attribute__((noinline)) void multiply_tile(const Slab& slab, int first_row,
                                                       const Strip<T>& strip, Lookahead& shared) {
  using Vector = typename Run<T>::Vector;
  const int64_t steps = strip.steps;
  const auto* a = reinterpret_cast<const typename Run<T>::Word*>(slab.a) + first_row * steps;
  Lookahead ahead = shared;
  Vector sums[kRows][2] = {};
  for (int64_t step = 0; step < steps; ++step) {
    ahead.step();
    const Vector left = strip.vectors[2 * step], right = strip.vectors[2 * step + 1];
    JQ_UNROLL for (int row = 0; row < kRows; ++row) {
      const Vector value = splat(a[row * steps + step]);
      sums[row][0] = multiply_add(value, left, sums[row][0]);
      sums[row][1] = multiply_add(value, right, sums[row][1]);
    }
  }
  shared = ahead;
  JQ_UNROLL for (int i = 0; i < 2 * kRows; ++i) {
    add_to_totals(slab, first_row + i / 2, strip.column + i % 2 * kLanes, sums[i / 2][i % 2]);
  }
}

template <int kRows, class T>
void multiply_strip(const Slab& slab, int row, const Strip<T>& strip, Lookahead& ahead) {
  // A last tile of two rows would wait on its own sums, so eight rows make two tiles of four.
  for (; row + kRows <= slab.rows && !(kRows > 4 && slab.rows - row == 8); row += kRows) {
    multiply_tile<kRows>(slab, row, strip, ahead);
  }
  if constexpr (kRows > 1) multiply_strip<kRows - 1>(slab, row, strip, ahead);
}

// Each strip is widened once, into the first-level cache.
template <class T>
JQ_KERNEL void multiply_rows(const Slab& slab) {
  using R = Run<T>;
  const int runs = slab.depth / R::kLength, bytes = runs * R::kBytes;
  Strip<std::conditional_t<R::kIntegers, int8_t, float>> strip;
  strip.steps = runs * R::kSteps;
  for (int index = 0; index < kStrips; ++index) {
    for (int run = 0; run < runs; ++run) {
      const R b(slab.b, run, index);
      JQ_UNROLL for (int i = 0; i < 2 * R::kSteps; ++i) {
        strip.vectors[2 * R::kSteps * run + i] = b.steps[i / 2][i % 2];
      }
    }
    strip.column = index * kStripWidth;
    Lookahead ahead(slab.b, (kStrips + index) * bytes, bytes,
                    ceil_div(slab.rows, kTileRows) * strip.steps);
    multiply_strip<kTileRows>(slab, 0, strip, ahead);
  }
}

void multiply(const Slab& slab) {
  with_weight_type(slab.b_dtype, [&]<class T>(T) { multiply_rows<T>(slab); });
  if (slab.b_dtype == DType::kFp8) spread_nans(slab);
}

}  // namespace
}  // namespace jq::cpu
