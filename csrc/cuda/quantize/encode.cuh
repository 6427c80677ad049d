// From floats to codes.
#pragma once

#include <cuda_fp8.h>

#include "core/params/quantize.h"
#include "cuda/chunk.cuh"
#include "cuda/quantize/soft_fp8.cuh"

namespace jq::cuda {

// x / scale for a 16-bit x and a moderate scale, from a reciprocal in two parts of the same sign.
// The quotient may be an ulp off, but never so that its code changes: a test tries every x with
// every scale that puts it next to a tie.
class ShortDivider {
 public:
  __device__ explicit ShortDivider(Scaler scaler) {
    high_ = __int_as_float(__float_as_int(scaler.multiplier) - 1);
    low_ = __fmul_rn(fmaf(-scaler.scale, high_, 1.0f), scaler.multiplier);
  }

  __device__ float operator()(float x) const { return fmaf(x, high_, __fmul_rn(x, low_)); }

 private:
  float high_, low_;
};

// Whether neither a remainder nor the reciprocal can underflow.
__device__ __forceinline__ bool is_moderate(float scale) {
  return fabsf(scale) > 0x1p-64f && fabsf(scale) < 0x1p64f;
}

// x / scale, correctly rounded, from the correctly rounded reciprocal: the quotient's remainder
// is exact, so one correction gives what a division would (Brisebarre, Muller and Raina, 2004).
// An extreme scale is moved towards 1, and `x` with it.
class CarefulDivider {
 public:
  __device__ explicit CarefulDivider(Scaler scaler) : scaler_(scaler) {
    if (is_moderate(scaler.scale)) return;
    shift_ = fabsf(scaler.scale) < 1.0f ? 0x1p64f : 0x1p-64f;
    scaler_ = static_scaler(scaler.scale * shift_, 0);
  }

  // The signs are arranged so that -0 stays -0. An infinity spoils the correction, and needs none.
  __device__ float operator()(float x) const {
    x = __fmul_rn(x, shift_);
    const float quotient = __fmul_rn(x, scaler_.multiplier);
    const float corrected = fmaf(-fmaf(quotient, scaler_.scale, -x), scaler_.multiplier, quotient);
    return isnan(corrected) ? quotient : corrected;
  }

 private:
  Scaler scaler_;
  float shift_ = 1.0f;
};

struct Fp8 {
  __device__ static uint32_t pack(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 890
    const uint32_t low = __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, __NV_E4M3);
    return low | uint32_t{__nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, __NV_E4M3)} << 16;
#else
    return soft_fp8(a) | soft_fp8(b) << 8 | soft_fp8(c) << 16 | soft_fp8(d) << 24;
#endif
  }
};

// Rounds and saturates; a NaN gives 0.
struct Int8 {
  __device__ static uint32_t pack(float a, float b, float c, float d) {
    return push(push(0, c, d), a, b);
  }

 private:
  __device__ static uint32_t push(uint32_t word, float low, float high) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
        : "+r"(word)
        : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
    return word;
  }
};

// An int32 has more digits than a float, so it is added in two exact parts.
__device__ __forceinline__ float add_zero_point(float scaled, int32_t zero_point) {
  const float rounded = isnan(scaled) ? 0.0f : rintf(scaled);
  return (rounded + float(zero_point & ~0xff)) + float(zero_point & 0xff);
}

template <class Format, class Scale>
__device__ __forceinline__ auto encoder(Scale scale) {
  return [=](const Floats& x) {
    return Codes{Format::pack(scale(x[0]), scale(x[1]), scale(x[2]), scale(x[3])),
                 Format::pack(scale(x[4]), scale(x[5]), scale(x[6]), scale(x[7]))};
  };
}

// Calls `use` with the function from `Floats` to `Codes` that a group needs. Choosing once, outside
// the caller's loop, leaves that loop free of branches. The values are widened from `T`.
template <class T, class Use>
__device__ __forceinline__ void with_encoder(const QuantizeParams& p, Scaler scaler, Use use) {
  const auto with_format = [&](auto scale) {
    is_fp8(p.rule) ? use(encoder<Fp8>(scale)) : use(encoder<Int8>(scale));
  };
  const auto multiply = [=](float x) { return __fmul_rn(x, scaler.multiplier); };
  if (scaler.gives_zeros()) {
    use([](const Floats&) { return Codes{}; });
  } else if (p.zero_point) {
    use(encoder<Int8>([=](float x) { return add_zero_point(multiply(x), scaler.zero_point); }));
  } else if (!divides(p.rule)) {
    with_format(multiply);
  } else if (sizeof(T) == 2 && is_moderate(scaler.scale)) {
    with_format(ShortDivider(scaler));
  } else {
    with_format(CarefulDivider(scaler));
  }
}

}  // namespace jq::cuda
