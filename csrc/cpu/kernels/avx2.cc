// The kernels for AVX2, with FMA and F16C.
#include <immintrin.h>

#include "cpu/kernels/prelude.h"

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

namespace jq::cpu {
namespace {

JQ_DEFINE_VECTORS(32);

Floats splat(float value) { return _mm256_set1_ps(value); }
Ints splat(int32_t value) { return Ints(_mm256_set1_epi32(value)); }

// These give `b` if either is a NaN.
Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }
Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }

Ints widen(const int8_t* values) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(values))); }
Uints widen(Halves values) { return Uints(_mm256_cvtepu16_epi32(__m128i(values))); }

Halves narrow(Uints values) {
  const __m256i both = __m256i(values);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
}

// Each value must fit in a byte.
void store_bytes(Ints values, int8_t* out) {
  const __m256i both = __m256i(values);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
  _mm_storeu_si64(out, _mm_packs_epi16(shorts, shorts));
}

Halves low_half(Ushorts values) { return Halves(_mm256_castsi256_si128(__m256i(values))); }
Halves high_half(Ushorts values) { return Halves(_mm256_extracti128_si256(__m256i(values), 1)); }

Floats from_float16(Halves bits) { return _mm256_cvtph_ps(__m128i(bits)); }
Halves to_float16(Floats values) { return Halves(_mm256_cvtps_ph(values, _MM_FROUND_NINT)); }

Floats round_to_even(Floats values) { return _mm256_round_ps(values, _MM_FROUND_NINT); }
Ints nearest_int(Floats values) { return Ints(_mm256_cvtps_epi32(values)); }

Floats fused_multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// Each lane of `a` and `b` is two int16. The byte form, vpmaddubsw, would saturate.
Ints multiply_add(Ints a, Ints b, Ints c) {
  Ints sum = c + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  asm("" : "+x"(sum));  // or the compiler reorders the sums, and runs out of registers
  return sum;
}

// The sums of each lane's four bytes.
Ints sum_bytes(Bytes values) {
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), __m256i(values));
  return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

// Alternates the elements of `a` and `b`, within each 16 bytes.
template <int kSize>
void interleave(Bytes a, Bytes b, Bytes& low, Bytes& high) {
  const __m256i x = __m256i(a), y = __m256i(b);
  low = Bytes(kSize == 1   ? _mm256_unpacklo_epi8(x, y)
              : kSize == 2 ? _mm256_unpacklo_epi16(x, y)
                           : _mm256_unpacklo_epi32(x, y));
  high = Bytes(kSize == 1   ? _mm256_unpackhi_epi8(x, y)
               : kSize == 2 ? _mm256_unpackhi_epi16(x, y)
                            : _mm256_unpackhi_epi32(x, y));
}

// Stores each 16 bytes `stride` after the last.
void scatter_lanes(Bytes values, std::byte* out, int64_t stride) {
  _mm256_storeu2_m128i(reinterpret_cast<__m128i_u*>(out + stride),
                       reinterpret_cast<__m128i_u*>(out), __m256i(values));
}

}  // namespace
}  // namespace jq::cpu

#include "cpu/kernels/table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

constinit const jq::cpu::Kernels jq::cpu::kAvx2Kernels = make_table();
