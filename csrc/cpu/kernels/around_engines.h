// What oneDNN and AMX need done to a slab's weights before their product, and to its sums after.
#pragma once

#include "cpu/kernels/slab.h"

namespace jq::cpu {
namespace {

JQ_KERNEL void widen_slab(const Slab& slab, Form form, std::byte* out) {
  with_weight_type(slab.b_dtype, [=]<class T>(T) {
    using R = Run<T>;
    if constexpr (!R::kIntegers) {
      constexpr int kPrefetched = 2048;
      float* words = reinterpret_cast<float*>(out);
      for (int run = 0; run < slab.depth / R::kLength; ++run) {
        JQ_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
          prefetch(slab.b, (run * kStrips + strip) * R::kBytes + kPrefetched);
          const R b(slab.b, run, strip);
          JQ_UNROLL for (int half = 0; half < 2; ++half) {
            const int column = strip * kStripWidth + half * kLanes;
            if (form == Form::kBfloat16) {  // only fp8 comes here, and needs no rounding
              const Uints pair =
                  Uints(b.steps[0][half]) >> 16 | Uints(b.steps[R::kSteps - 1][half]);
              write(pair, words + run * kPanelWidth + column);
              continue;
            }
            JQ_UNROLL for (int step = 0; step < R::kSteps; ++step) {
              write(b.steps[step][half], words + (run * R::kSteps + step) * kPanelWidth + column);
            }
          }
        }
      }
    }
  });
}

// `excess`, if present, is in every row of integer sums and does not belong there.
JQ_KERNEL void add_sums(const Slab& given, const void* sums, const int32_t* excess) {
  const Slab slab = given;
  for (int row = 0; row < slab.rows; ++row) {
    for (int column = 0; column < kPanelWidth; column += kLanes) {
      const Ints bits = load(static_cast<const int32_t*>(sums) + row * kPanelWidth + column);
      if (slab.b_dtype != DType::kInt8) {
        add_to_totals(slab, row, column, Floats(bits));
      } else {
        add_to_totals(slab, row, column, excess ? bits - load(excess + column) : bits);
      }
    }
  }
}

}  // namespace
}  // namespace jq::cpu
