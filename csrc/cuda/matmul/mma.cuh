// The warp-level product of Ampere and later: 16 x 8 sums over 32 of K.
//
// Lane l holds four sums. Sum i is at row l / 4 + 8 * (i / 2), and column 2 * (l % 4) + i % 2.
#pragma once

#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm89.hpp>

namespace jq::cuda {

struct Int8Mma {
  using Sum = uint32_t;

  __device__ static void add(const uint32_t (&a)[4], const uint32_t (&b)[2], Sum (&d)[4]) {
    cute::SM80_16x8x32_S32S8S8S32_TN::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[0],
                                          b[1], d[0], d[1], d[2], d[3]);
  }
};

// From Ada on.
struct Fp8Mma {
  using Sum = float;
  static constexpr float kCorrection = 1.0f;

  __device__ static void add(const uint32_t (&a)[4], const uint32_t (&b)[2], Sum (&d)[4]) {
#if __CUDA_ARCH__ >= 890
    cute::SM89_16x8x32_F32E4M3E4M3F32_TN::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[0],
                                              b[1], d[0], d[1], d[2], d[3]);
#else
    __trap();
#endif
  }
};

// For chips without fp8. A code's bits, moved into a float16's fields, give its value over 256.
struct WidenedFp8Mma {
  using Sum = float;
  static constexpr float kCorrection = 256.0f * 256.0f;

  // The order of K within an instruction is free, so long as both operands agree.
  __device__ static void add(const uint32_t (&a)[4], const uint32_t (&b)[2], Sum (&d)[4]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      cute::SM80_16x8x16_F32F16F16F32_TN::fma(
          d[0], d[1], d[2], d[3], widen_odd_bytes(a[2 * i]), widen_odd_bytes(a[2 * i + 1]),
          widen_odd_bytes(a[2 * i] << 8), widen_odd_bytes(a[2 * i + 1] << 8), widen_odd_bytes(b[i]),
          widen_odd_bytes(b[i] << 8), d[0], d[1], d[2], d[3]);
    }
  }

 private:
  __device__ static uint32_t widen_odd_bytes(uint32_t codes) {
    const uint32_t magnitudes = (codes & 0x7f007f00) >> 1;
    const uint32_t nans = (magnitudes + 0x00800080) & 0x40004000;  // only 0x7f carries this far
    return (codes & 0x80008000) | magnitudes | nans;
  }
};

}  // namespace jq::cuda
