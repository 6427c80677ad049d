#pragma once

#include "core/params/matmul.h"

namespace jq {

enum class Activation : uint8_t { kSilu, kGeluTanh };

// GELU's tanh form is gate * sigmoid(gate * (kGeluLinear + kGeluCubic * gate^2)). Written with the
// tanh, it would cancel for a negative gate.
inline constexpr double kGeluLinear = 1.5957691216057308;  // 2 * sqrt(2 / pi)
inline constexpr double kGeluCubic = 0.044715 * kGeluLinear;

// out = T(T(activation(gate)) * up), where T is the one dtype of all three.
struct GatedActivationParams {
  int64_t rows, columns;
  Matrix gate, up, out;
  Activation activation;
};

// The same, of two products that are each rounded to T first. They share their sizes, flags,
// activations, stack index and `out`. Each has its own weight, scales, sums, bias and `b_scratch`.
struct GatedMatmulParams {
  MatmulParams gate;
  MatmulParams up;
  Activation activation;
};

}  // namespace jq
