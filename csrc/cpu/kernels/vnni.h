// The int8 product of a few rows, by `add_byte_products`, straight from the panel.
#pragma once

#include "cpu/kernels/multiply.h"

namespace jq::cpu {
namespace {

// VNNI wants one operand unsigned, so the weights get 128 added, and the sums have that taken off.
template <int kRows>
JQ_KERNEL void multiply_byte_tile(const Slab& slab, int first_row, Lookahead& shared) {
  constexpr int kVectors = kPanelWidth / kLanes;
  const int64_t runs = slab.depth / 4;
  const int32_t* a = reinterpret_cast<const int32_t*>(slab.a) + first_row * runs;
  Lookahead ahead = shared;
  Ints sums[kRows][kVectors] = {};
  for (int64_t run = 0; run < runs; ++run) {
    Ubytes b[kVectors];
    JQ_UNROLL for (int i = 0; i < kVectors; ++i) {
      ahead.step();
      b[i] = read<Ubytes>(slab.b + (run * kVectors + i) * sizeof(Ubytes)) ^ 0x80;
    }
    JQ_UNROLL for (int row = 0; row < kRows; ++row) {
      const Bytes value = Bytes(splat(a[row * runs + run]));
      JQ_UNROLL for (int i = 0; i < kVectors; ++i) {
        sums[row][i] = add_byte_products(b[i], value, sums[row][i]);
      }
    }
  }
  shared = ahead;
  JQ_UNROLL for (int row = 0; row < kRows; ++row) {
    const int8_t* codes = reinterpret_cast<const int8_t*>(a + row * runs);
    Ints partial = {};
    for (int i = 0; i < slab.depth; i += sizeof(Bytes)) {
      partial = add_byte_products(Ubytes{} + 0x80, read<Bytes>(codes + i), partial);
    }
    const Ints excess = splat(sum_lanes(partial));
    JQ_UNROLL for (int i = 0; i < kVectors; ++i) {
      add_to_totals(slab, first_row + row, i * kLanes, sums[row][i] - excess);
    }
  }
}

void multiply_bytes(const Slab& slab) {
  constexpr void (*kTiles[])(const Slab&, int, Lookahead&) = {
      multiply_byte_tile<1>, multiply_byte_tile<2>, multiply_byte_tile<3>, multiply_byte_tile<4>};
  constexpr int kMostRows = std::size(kTiles);
  const int bytes = slab.depth * kPanelWidth;
  Lookahead ahead(slab.b, bytes, bytes, ceil_div(slab.rows, kMostRows) * bytes / sizeof(Ubytes));
  for (int row = 0; row < slab.rows; row += kMostRows) {
    kTiles[std::min(kMostRows, slab.rows - row) - 1](slab, row, ahead);
  }
}

}  // namespace
}  // namespace jq::cpu
