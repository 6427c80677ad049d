// The kernels for AVX-512 with VNNI. See avx2.cc for what each function must do.
#pragma GCC diagnostic ignored "-Wuninitialized"  // GCC 12 warns about its own intrinsics
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "cpu/kernels/prelude.h"

#ifdef __clang__
#pragma clang attribute push(                                                          \
    __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c"))), \
    apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c")
#endif

namespace jq::cpu {
namespace {

JQ_DEFINE_VECTORS(64);

constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

Floats splat(float value) { return _mm512_set1_ps(value); }
Ints splat(int32_t value) { return Ints(_mm512_set1_epi32(value)); }

Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }
Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }

Ints widen(const int8_t* values) {
  return Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(values))));
}

Uints widen(Halves values) { return Uints(_mm512_cvtepu16_epi32(__m256i(values))); }
Halves narrow(Uints values) { return Halves(_mm512_cvtepi32_epi16(__m512i(values))); }

void store_bytes(Ints values, int8_t* out) {
  _mm_storeu_si128(reinterpret_cast<__m128i_u*>(out), _mm512_cvtepi32_epi8(__m512i(values)));
}

Halves low_half(Ushorts values) { return Halves(_mm512_castsi512_si256(__m512i(values))); }
Halves high_half(Ushorts values) { return Halves(_mm512_extracti64x4_epi64(__m512i(values), 1)); }

Floats from_float16(Halves bits) { return _mm512_cvtph_ps(__m256i(bits)); }
Halves to_float16(Floats values) { return Halves(_mm512_cvtps_ph(values, kNearest)); }

Floats round_to_even(Floats values) { return _mm512_roundscale_ps(values, kNearest); }
Ints nearest_int(Floats values) { return Ints(_mm512_cvtps_epi32(values)); }

Floats fused_multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

Ints multiply_add(Ints a, Ints b, Ints c) {
  return Ints(_mm512_dpwssd_epi32(__m512i(c), __m512i(a), __m512i(b)));
}

// Adds to each lane of `c` the four products of its bytes in `a` and `b`.
Ints add_byte_products(Ubytes a, Bytes b, Ints c) {
  asm("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));  // GCC copies the intrinsic's sums about
  return c;
}

int32_t sum_lanes(Ints values) { return _mm512_reduce_add_epi32(__m512i(values)); }

Ints sum_bytes(Bytes values) {
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_set1_epi8(1), __m512i(values));
  return Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}

template <int kSize>
void interleave(Bytes a, Bytes b, Bytes& low, Bytes& high) {
  const __m512i x = __m512i(a), y = __m512i(b);
  low = Bytes(kSize == 1   ? _mm512_unpacklo_epi8(x, y)
              : kSize == 2 ? _mm512_unpacklo_epi16(x, y)
                           : _mm512_unpacklo_epi32(x, y));
  high = Bytes(kSize == 1   ? _mm512_unpackhi_epi8(x, y)
               : kSize == 2 ? _mm512_unpackhi_epi16(x, y)
                            : _mm512_unpackhi_epi32(x, y));
}

void scatter_lanes(Bytes values, std::byte* out, int64_t stride) {
  const auto to = [=](int lane) { return reinterpret_cast<__m128i_u*>(out + lane * stride); };
  _mm_storeu_si128(to(0), _mm512_castsi512_si128(__m512i(values)));
  _mm_storeu_si128(to(1), _mm512_extracti32x4_epi32(__m512i(values), 1));
  _mm_storeu_si128(to(2), _mm512_extracti32x4_epi32(__m512i(values), 2));
  _mm_storeu_si128(to(3), _mm512_extracti32x4_epi32(__m512i(values), 3));
}

}  // namespace
}  // namespace jq::cpu

#include "cpu/kernels/table.h"
#include "cpu/kernels/vnni.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

constinit const jq::cpu::Kernels jq::cpu::kAvx512Kernels = make_table(multiply_bytes);
