// The arithmetic of the fused producers, one chunk at a time, rounded as docs/numerics.md says.
#pragma once

#include "cuda/chunk.cuh"

namespace jq::cuda {

template <class T, class Op>
__device__ __forceinline__ Chunk<T> combine(const Chunk<T>& a, const Chunk<T>& b, Op op) {
  using Word = std::conditional_t<sizeof(T) == 4, float, Pair<T>>;
  Chunk<T> result;
#pragma unroll
  for (int i = 0; i < result.kWords; ++i) {
    result.words[i] =
        bit_cast<uint32_t>(op(bit_cast<Word>(a.words[i]), bit_cast<Word>(b.words[i])));
  }
  return result;
}

// The `_rn` forms are never contracted into a multiply-add.
struct Add {
  __device__ float operator()(float a, float b) const { return __fadd_rn(a, b); }
  template <class P>
  __device__ P operator()(P a, P b) const {
    return __hadd2_rn(a, b);
  }
};

struct Multiply {
  __device__ float operator()(float a, float b) const { return __fmul_rn(a, b); }
  template <class P>
  __device__ P operator()(P a, P b) const {
    return __hmul2_rn(a, b);
  }
};

// With the correctly rounded exponential.
__device__ __forceinline__ float exact_silu(float gate) {
  return gate / (1.0f + float(exp(-double(gate))));
}

// From the special function unit: a few float32 ulps off, and more as a negative gate grows. The
// unit flushes a subnormal reciprocal, so both sides of the fraction are quartered.
__device__ __forceinline__ float quick_silu(float gate) {
  constexpr float kLog2E = 1.4426950408889634f, kQuarter = 0.25f;
  float exponential, reciprocal;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(exponential) : "f"(gate * -kLog2E));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(fmaf(exponential, kQuarter, kQuarter)));
  return gate * kQuarter * reciprocal;
}

// Whether `quick_silu`'s result might round to another value than `exact_silu`'s. The margin is no
// bound on the error, but no 16-bit gate is wrong outside it. The tests try every gate.
template <class T>
__device__ __forceinline__ bool is_doubtful(float silu) {
  constexpr float kMargin = 0x1p-21f;
  if (sizeof(T) == 4) return true;
#if __CUDA_ARCH__ == 900  // on Hopper, the few bfloat16 gates near a tie fall on the right side
  if (std::is_same_v<T, bfloat16>) return false;
#endif
  const uint32_t bounds = round_pair<T>(silu * (1 - kMargin), silu * (1 + kMargin));
  return bounds >> 16 != (bounds & 0xffff);
}

// A rolled loop keeps this rare path short. Registers cannot be indexed, so the chunk rotates:
// each gate leaves at the front, and its SiLU joins at the back.
template <class T>
__device__ __forceinline__ Chunk<T> careful_silu(Chunk<T> chunk) {
#pragma unroll 1
  for (int turn = 0; turn < kChunk; ++turn) {
    const float gate = widen(chunk)[0];
    float silu = quick_silu(gate);
    if (is_doubtful<T>(silu)) silu = exact_silu(gate);
    const uint32_t bits = round_to<T>({silu}).words[0];
#pragma unroll
    for (int i = 0; i < chunk.kWords; ++i) {
      const uint32_t next = i + 1 < chunk.kWords ? chunk.words[i + 1] : bits;
      chunk.words[i] = __funnelshift_rc(chunk.words[i], next, 8 * sizeof(T));
    }
  }
  return chunk;
}

template <class T>
__device__ __forceinline__ Chunk<T> silu_mul(const Chunk<T>& gate, const Chunk<T>& up) {
  Floats values = widen(gate);
  bool doubtful = false;
#pragma unroll
  for (float& value : values.values) {
    value = quick_silu(value);
    doubtful |= is_doubtful<T>(value);
  }
  Chunk<T> silu = round_to<T>(values);
  if (doubtful) silu = careful_silu(gate);
  return combine(silu, up, Multiply{});
}

template <class T>
__device__ __forceinline__ float sum_of_squares(const Chunk<T>& chunk) {
  const Floats values = widen(chunk);
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sum = fmaf(values[i], values[i], sum);
  return sum;
}

template <class T>
__device__ __forceinline__ Chunk<T> scale_by(const Chunk<T>& x, float factor) {
  Floats values = widen(x);
#pragma unroll
  for (float& value : values.values) value = __fmul_rn(value, factor);
  return round_to<T>(values);
}

// Multiplies by a weight of another dtype. `window` counts from the weight's element `origin`.
template <class T, class Window>
__device__ __forceinline__ Chunk<T> weigh(const Chunk<T>& x, FloatVector weight, int origin,
                                          Window window) {
  Floats values = widen(x);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (window.has(i)) {
      values[i] = __fmul_rn(values[i], load_float(weight, origin + window.column + i));
    }
  }
  return round_to<T>(values);
}

}  // namespace jq::cuda
