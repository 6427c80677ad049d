// The quantising kernels.
#pragma once

#include "core/params/quantize.h"
#include "cuda/device.h"

namespace jq::cuda {

// A group that one block or cluster can hold is read once. A larger one is read twice.
enum class Pass : uint8_t {
  kWhole,    // measure, store the scale and encode
  kMeasure,  // merge the ranges into the memory of the scales
  kEncode,   // encode, with a static scale or with a range that is in memory
};

// Any producer and grouping, but no transposition. Threads run along rows.
bool rows_fit_one_pass(const QuantizeParams& params, const Device& device);
Status quantize_rows(const QuantizeParams& params, Pass pass, const Queue& queue);

// Plain input with a scale for each 128 x 128 block, or for each column of `x`.
bool tiles_serve(const QuantizeParams& params);
bool tiles_fit_one_pass(const QuantizeParams& params);
Status quantize_tiles(const QuantizeParams& params, Pass pass, const Queue& queue);

// On Hopper, a transposed weight with a scale for each channel, and a K of up to 16,384.
bool strips_serve(const QuantizeParams& params, const Device& device);
Status quantize_strips(const QuantizeParams& params, const Queue& queue);

// A few thousand plain, contiguous values with one static scale.
bool is_short_run(const QuantizeParams& params, const Device& device);
Status quantize_short_run(const QuantizeParams& params, const Queue& queue);

}  // namespace jq::cuda
