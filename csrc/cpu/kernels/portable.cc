// The kernels for any processor, in the compiler's generic vectors. See avx2.cc for what each
// function must do.
#include "cpu/kernels/prelude.h"

namespace jq::cpu {
namespace {

JQ_DEFINE_VECTORS(16);

Floats splat(float value) { return Floats{value, value, value, value}; }
Ints splat(int32_t value) { return Ints{value, value, value, value}; }

Floats minimum(Floats a, Floats b) { return a < b ? a : b; }
Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

Ints widen(const int8_t* values) { return Ints{values[0], values[1], values[2], values[3]}; }
Uints widen(Halves values) { return __builtin_convertvector(values, Uints); }
Halves narrow(Uints values) { return __builtin_convertvector(values, Halves); }

void store_bytes(Ints values, int8_t* out) {
  for (int lane = 0; lane < kLanes; ++lane) out[lane] = int8_t(values[lane]);
}

Halves low_half(Ushorts values) { return Halves{values[0], values[1], values[2], values[3]}; }
Halves high_half(Ushorts values) { return Halves{values[4], values[5], values[6], values[7]}; }

constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;

Floats from_float16(Halves bits) {
  const Uints wide = widen(bits);
  const Ints rest = Ints(wide & 0x7fff);
  const Uints subnormal = Uints(__builtin_convertvector(rest, Floats) * 0x1p-24f);
  const Uints normal = Uints(rest << 13) + kFloat16Rebias;
  const Uints magnitude = rest < 0x400 ? subnormal : rest < 0x7c00 ? normal : normal | 0x7f800000;
  return Floats(magnitude | (wide & 0x8000) << 16);
}

Halves to_float16(Floats values) {
  const Uints bits = Uints(values) & 0x7fffffff;
  const Floats magnitude = Floats(bits);
  // Adding a half rounds a subnormal to float16's spacing, and leaves its bits at the low end.
  const Uints subnormal = Uints(magnitude + 0.5f) - Uints(splat(0.5f));
  const Uints normal = (bits - kFloat16Rebias + 0xfff + (bits >> 13 & 1)) >> 13;
  const Uints too_large = magnitude == magnitude ? Uints{} + 0x7c00 : Uints{} + 0x7fff;
  const Uints rest = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : too_large;
  return narrow(rest | (Uints(values) >> 16 & 0x8000));
}

Floats round_to_even(Floats values) {
  const Floats magnitude = Floats(Uints(values) & 0x7fffffff);
  const Floats rounded = magnitude < 0x1p23f ? magnitude + 0x1p23f - 0x1p23f : magnitude;
  return Floats(Uints(rounded) | (Uints(values) & 0x80000000));
}

// For magnitudes under 2^22.
Ints nearest_int(Floats values) { return Ints(values + 0x1.8p23f) - Ints(splat(0x1.8p23f)); }

Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}

Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

Ints sum_pairs(Shorts values) { return (Ints(Uints(values) << 16) >> 16) + (Ints(values) >> 16); }

// The product of two int8 codes fits in an int16.
Ints multiply_add(Ints a, Ints b, Ints c) { return c + sum_pairs(Shorts(a) * Shorts(b)); }

Ints sum_bytes(Bytes values) {
  return sum_pairs((Shorts(Ushorts(values) << 8) >> 8) + (Shorts(values) >> 8));
}

template <int kSize>
void interleave(Bytes a, Bytes b, Bytes& low, Bytes& high) {
  using Vector =
      std::conditional_t<kSize == 1, Bytes, std::conditional_t<kSize == 2, Shorts, Ints>>;
  constexpr int kCount = 16 / kSize;
  Vector first, second;
  JQ_UNROLL for (int i = 0; i < kCount; ++i) {
    first[i] = Vector(i % 2 ? b : a)[i / 2];
    second[i] = Vector(i % 2 ? b : a)[(kCount + i) / 2];
  }
  low = Bytes(first);
  high = Bytes(second);
}

void scatter_lanes(Bytes values, std::byte* out, int64_t) { memcpy(out, &values, sizeof(values)); }

}  // namespace
}  // namespace jq::cpu

#include "cpu/kernels/table.h"

constinit const jq::cpu::Kernels jq::cpu::kPortableKernels = make_table();
