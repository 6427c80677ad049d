// Gathers the kernels, for the vectors that the including file has defined.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/around_engines.h"
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/producers.h"
#include "cpu/kernels/quantize.h"
#include "cpu/kernels/stream.h"
#include "cpu/kernels/weights.h"

namespace jq::cpu {
namespace {

constexpr Kernels make_table(void (*multiply_bytes)(const Slab&) = nullptr) {
  return {
      .to_float32 = to_float32,
      .from_float32 = from_float32,
      .transpose = transpose,
      .sum_rows = sum_rows,
      .gated = gated,
      .add = add,
      .rms_norm = rms_norm,
      .measure = measure,
      .encode = encode,
      .decode = decode,
      .prepare = prepare,
      .multiply = multiply,
      .stream = stream,
      .multiply_bytes = multiply_bytes,
      .widen = widen_slab,
      .add_sums = add_sums,
      .spread_nans = spread_nans,
      .finish = finish,
  };
}

}  // namespace
}  // namespace jq::cpu
