// Parts of a product, made by pointer arithmetic on the host.
#pragma once

#include "core/params/matmul.h"

namespace jq {

template <class Pointer>
void advance(Pointer*& data, int64_t bytes) {
  if (data) data = reinterpret_cast<Pointer*>(reinterpret_cast<uintptr_t>(data) + bytes);
}

// The channels at which a weight can be cut: a block of scales and a panel stay whole.
inline int channel_unit(const MatmulParams& p) {
  return p.block_scaled ? kScaleBlock : p.b_layout == Layout::kPanels ? kPanelWidth : 1;
}

// Moves the weight, with its tables and bias, past a multiple of `channel_unit` channels.
inline void skip_channels(MatmulParams& p, int64_t channels) {
  const int64_t scale_rows = channels / channels_per_scale(p);
  advance(p.b.data, channels * p.b.stride * size_of(p.b.dtype));
  advance(p.b_scale.data, scale_rows * p.b_scale.row_stride * sizeof(float));
  advance(p.b_sums.data, channels * p.b_sums.row_stride * sizeof(int32_t));
  advance(p.bias.data, channels * size_of(p.bias.dtype));
}

}  // namespace jq
