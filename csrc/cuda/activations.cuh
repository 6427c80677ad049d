// The activations of gated layers, as accurate as docs/numerics.md says.
#pragma once

#include "core/params/gated.h"
#include "cuda/quantize/producers.cuh"

namespace jq::cuda {

// The exponential is at most 1, so that a result near bfloat16's smallest is not lost to overflow.
__device__ __forceinline__ float gelu_tanh(float gate) {
  const float exponent = gate * fmaf(float(kGeluCubic) * gate, gate, float(kGeluLinear));
  const float small = expf(-fabsf(exponent));
  return __fmul_rn(__fdividef(gate, __fadd_rn(1.0f, small)), gate < 0.0f ? small : 1.0f);
}

// T(T(activation(gate)) * up).
template <class T>
__device__ __forceinline__ Chunk<T> activate_mul(Activation activation, const Chunk<T>& gate,
                                                 const Chunk<T>& up) {
  switch (activation) {
    case Activation::kSilu: return silu_mul(gate, up);
    case Activation::kGeluTanh: {
      Floats values = widen(gate);
#pragma unroll
      for (float& value : values.values) value = gelu_tanh(value);
      return combine(round_to<T>(values), up, Multiply{});
    }
  }
  __builtin_unreachable();
}

}  // namespace jq::cuda
