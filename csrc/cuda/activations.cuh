// The activations of gated layers, as accurate as docs/numerics.md says.
#pragma once

#include "core/params/gated.h"
#include "cuda/quantize/producers.cuh"

namespace jq::cuda {

template <class T>
__device__ __forceinline__ float silu(float gate) {
  if constexpr (sizeof(T) == 2) {
    const float quick = quick_silu(gate);
    if (!is_doubtful<T>(gate, quick)) return quick;
  }
  return exact_silu(gate);
}

// The exponential is at most 1, so that a result near bfloat16's smallest is not lost to overflow.
__device__ __forceinline__ float gelu_tanh(float gate) {
  const float exponent = gate * fmaf(float(kGeluCubic) * gate, gate, float(kGeluLinear));
  const float small = expf(-fabsf(exponent));
  return __fmul_rn(gate * __frcp_rn(__fadd_rn(1.0f, small)), gate < 0.0f ? small : 1.0f);
}

// `gate` is a value of T. The result is yet to be rounded to T.
template <class T>
__device__ __forceinline__ float activate(Activation activation, float gate) {
  switch (activation) {
    case Activation::kSilu: return silu<T>(gate);
    case Activation::kGeluTanh: return gelu_tanh(gate);
  }
  __builtin_unreachable();
}

}  // namespace jq::cuda
