// A mixture of experts: sorts the slots by expert, runs two ragged products, and sums by token.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "cpu/backend.h"
#include "cpu/level.h"
#include "cpu/matmul/product.h"
#include "cpu/matmul/ragged.h"

namespace jq::cpu {
namespace {

// Gives each slot its row, or -1, and returns the bounds of the experts' groups.
std::vector<int64_t> route(const MoeParams& p) {
  const int64_t slots = p.tokens * p.top_k;
  std::vector<int64_t> bounds(p.experts + 1);
  for (int64_t slot = 0; slot < slots; ++slot) {
    const int expert = p.slot_rows[slot] = p.expert_of(slot);
    if (expert >= 0) ++bounds[expert + 1];
  }
  std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
  std::vector<int64_t> next = bounds;
  for (int32_t& row : std::span(p.slot_rows, slots)) {
    if (row >= 0) row = next[row]++;
  }
  return bounds;
}

// Copies each token's codes, with their scales and zero point, to the rows of its slots.
void gather(const MoeParams& p, Threading threading) {
  const QuantizeParams& from = p.quantize_tokens;
  const MatmulParams& to = p.gate_up.gate;
  const int64_t scales = from.grouping.groups_across;
  Team(threading, 0.05 * to.m * to.k).run(p.tokens, [&](int64_t token, int) {
    for (const int32_t row : std::span(p.slot_rows + token * p.top_k, p.top_k)) {
      if (row < 0) continue;
      memcpy(address(to.a, row), address(from.codes, token), to.k);
      std::copy_n(from.scale + token * scales, scales, const_cast<float*>(to.a_scale.at(row)));
      if (from.zero_point) *const_cast<int32_t*>(to.a_zero_point.at(row)) = from.zero_point[token];
    }
  });
}

QuantizeParams first_rows(QuantizeParams p, int64_t rows) {
  p.rows = p.grouping.matrix_rows = p.grouping.groups_down = rows;
  p.grouping.count = rows * p.grouping.groups_across;
  return p;
}

// Adds each token's weighted terms in the order of its slots.
void combine(const MoeParams& p, Threading threading) {
  constexpr int64_t kWidth = 1024;
  const Kernels& k = kernels();
  const Matrix weights = {const_cast<void*>(p.expert_weights.data), 1, p.expert_weights.dtype};
  const int64_t across = ceil_div(p.down.n, kWidth);
  Team(threading, 0.2 * p.down.m * p.down.n).run(p.tokens * across, [&](int64_t task, int) {
    const int64_t token = task / across, column = task % across * kWidth;
    const int64_t width = std::min(kWidth, p.down.n - column);
    float sums[kWidth], term[kWidth], weight;
    std::fill_n(sums, width, 0.0f);
    for (int64_t slot = token * p.top_k; slot < (token + 1) * p.top_k; ++slot) {
      if (p.slot_rows[slot] < 0) continue;
      k.to_float32(address(weights, slot), weights.dtype, 1, &weight);
      k.to_float32(address(p.down.out, p.slot_rows[slot], column), p.down.out.dtype, width, term);
      for (int64_t i = 0; i < width; ++i) sums[i] += weight * term[i];
    }
    k.from_float32(sums, width, p.out.dtype, address(p.out, token, column));
  });
}

}  // namespace

template <>
Status CpuBackend::run(const QuantizeParams&) const;
template <>
Status CpuBackend::run(const GatedActivationParams&) const;

Status CpuBackend::moe(const MoeParams& p, std::string_view plan) const {
  JQ_TRY(check_product(plan));
  const std::vector<int64_t> bounds = route(p);
  if (const int64_t rows = bounds.back()) {
    JQ_TRY(run(p.quantize_tokens));
    gather(p, threading_);
    multiply_groups(p.gate_up.gate, p.activate.rows ? nullptr : &p.gate_up, bounds, threading_);
    if (GatedActivationParams activate = p.activate; activate.rows) {
      activate.rows = rows;
      JQ_TRY(run(activate));
    }
    JQ_TRY(run(first_rows(p.quantize_hidden, rows)));
    multiply_groups(p.down, nullptr, bounds, threading_);
  }
  combine(p, threading_);
  return {};
}

}  // namespace jq::cpu
