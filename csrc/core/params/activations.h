// How a product's float activations become its `a`.
#pragma once

#include <utility>

#include "core/params/matmul.h"
#include "core/params/quantize.h"
#include "core/status.h"

namespace jq {

JQ_INLINE constexpr Rule activation_rule(bool int8, bool block_scaled) {
  return int8 ? Rule::kInt8Dynamic : block_scaled ? Rule::kFp8Group : Rule::kFp8Row;
}

// Quantises `x` into the product's `a`, per row or per 128 columns.
inline QuantizeParams activation_quantizer(Matrix x, const MatmulParams& p) {
  if (p.a.dtype != DType::kInt8 && p.a.dtype != DType::kFp8) no_kernel_for("dtype");
  const int64_t group_columns = p.block_scaled ? kScaleBlock : p.k;
  const int64_t groups_across = scales_in_a_row(p);
  return {.producer = Producer::kPlain,
          .rule = activation_rule(p.a.dtype == DType::kInt8, p.block_scaled),
          .rows = p.m,
          .columns = p.k,
          .grouping = {p.m, 1, group_columns, p.m, groups_across, p.m * groups_across},
          .x = x,
          .bounds = {float(kAmaxFloor), INFINITY},
          .codes = p.a,
          .scale = const_cast<float*>(p.a_scale.data)};
}

inline bool needs_quantizer(const MatmulParams& p) {
  return p.x.dtype != DType::kOther && scales_in_a_row(p) > 0;
}

// Runs that quantiser as a kernel of its own, if the product needs one.
Status quantize_activations(const auto& backend, MatmulParams& p) {
  if (!needs_quantizer(p)) return {};
  p.b_is_ready = true;
  return backend.before_our_kernel().run(activation_quantizer(std::exchange(p.x, {}), p));
}

}  // namespace jq
