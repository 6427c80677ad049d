// Loads and stores that convert between float32 and the narrow formats, rounding to nearest even.
#pragma once

namespace jq::cpu {
namespace {

constexpr int kStreamLead = 32 * sizeof(Floats);  // how far ahead a stream is prefetched

enum class Float16 : uint16_t {};
enum class Bfloat16 : uint16_t {};
enum class Fp8 : int8_t {};

template <class T>
constexpr DType kDTypeOf = DType::kFloat32;
template <>
constexpr DType kDTypeOf<Float16> = DType::kFloat16;
template <>
constexpr DType kDTypeOf<Bfloat16> = DType::kBfloat16;
template <>
constexpr DType kDTypeOf<Fp8> = DType::kFp8;
template <>
constexpr DType kDTypeOf<int8_t> = DType::kInt8;

// Calls `visit` with a value of the type that holds a float dtype.
template <class Visit>
void with_float_type(DType dtype, Visit visit) {
  if (dtype == DType::kBfloat16) return visit(Bfloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  if (dtype == DType::kFloat32) return visit(float{});
  no_kernel_for("dtype");
}

template <class Vector>
Vector read(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof(vector));
  return vector;
}

template <class Vector>
void write(Vector vector, void* to) {
  memcpy(to, &vector, sizeof(vector));
}

Floats magnitude(Floats values) { return Floats(Uints(values) & 0x7fffffff); }
Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
Ints maximum(Ints a, Ints b) { return a > b ? a : b; }

// The result is in the high 16 bits.
Uints round_to_bfloat16(Floats values) {
  const Uints bits = Uints(values);
  return values == values ? bits + 0x7fff + (bits >> 16 & 1) : Uints{} + 0x7fff0000;
}

// Takes fp8 codes in the high bytes, and gives the float16 of each over 256, subnormals included.
// A NaN becomes 480 / 256.
Ushorts fp8_to_float16(Shorts codes) { return Ushorts(codes >> 1) & 0xbf80; }

// The codes, sign-extended.
Ints to_fp8(Floats values) {
  const Floats capped = minimum(magnitude(values), splat(kFp8Max));
  const Ints exponent = maximum(Ints(capped) & 0x7f800000, Ints(splat(0x1p-6f)));
  // Adding 2^20 times the leading power rounds to fp8's spacing, and counts steps in the low bits.
  const Ints steps = Ints(capped + Floats(exponent + (20 << 23))) & 0xff;
  const Ints rest = steps + (exponent >> 20) - ((127 - 6) << 3);
  return values == values ? rest | (Ints(values) >> 31 & ~0x7f) : splat(0x7f);
}

Floats load(const float* from) { return read<Floats>(from); }
Ints load(const int32_t* from) { return read<Ints>(from); }
Ints load(const int8_t* from) { return widen(from); }
Floats load(const Float16* from) { return from_float16(read<Halves>(from)); }
Floats load(const Bfloat16* from) { return Floats(widen(read<Halves>(from)) << 16); }

Floats load(const Fp8* from) {
  const Ints codes = widen(reinterpret_cast<const int8_t*>(from));
  const Ints rest = codes & 0x7f;
  const Ints subnormal = Ints(to_floats(rest) * 0x1p-9f);
  const Ints normal = rest == 0x7f ? Ints(splat(NAN)) : (rest << 20) + ((127 - 7) << 23);
  return Floats((rest < 8 ? subnormal : normal) | (codes & INT32_MIN));
}

void store(Floats values, float* to) { write(values, to); }
void store(Ints values, int8_t* to) { store_bytes(values, to); }
void store(Floats values, Bfloat16* to) { write(narrow(round_to_bfloat16(values) >> 16), to); }

void store(Floats values, Float16* to) {
  write(to_float16(values == values ? values : Floats(splat(INT32_MAX))), to);
}

Floats round_like(float, Floats values) { return values; }
Floats round_like(Float16, Floats values) { return from_float16(to_float16(values)); }
Floats round_like(Bfloat16, Floats values) {
  return Floats(round_to_bfloat16(values) & 0xffff0000);
}

// The lanes that a step of `for_each_vector` covers: all of them, or the first few.
struct AllLanes {};

template <class T>
auto load(const T* from, AllLanes) {
  return load(from);
}

// The other lanes are zero.
template <class T>
auto load(const T* from, int lanes) {
  T padded[kLanes] = {};
  for (int lane = 0; lane < lanes; ++lane) padded[lane] = from[lane];
  return load(padded);
}

template <class Vector, class T>
void store(Vector values, T* to, AllLanes) {
  store(values, to);
}

template <class Vector, class T>
void store(Vector values, T* to, int lanes) {
  T padded[kLanes];
  store(values, padded);
  memcpy(to, padded, lanes * sizeof(T));
}

// Calls `step(index, lanes)` until the indices from `begin` to `end` are covered.
template <class Step>
void for_each_vector(int64_t begin, int64_t end, Step step) {
  for (; begin + kLanes <= end; begin += kLanes) step(begin, AllLanes{});
  if (begin < end) step(begin, int(end - begin));
}

JQ_KERNEL void to_float32(const void* values, DType dtype, int64_t count, float* out) {
  with_float_type(dtype, [=]<class T>(T) {
    for_each_vector(0, count, [=](int64_t i, auto lanes) {
      store(load(static_cast<const T*>(values) + i, lanes), out + i, lanes);
    });
  });
}

JQ_KERNEL void from_float32(const float* values, int64_t count, DType dtype, void* out) {
  with_float_type(dtype, [=]<class T>(T) {
    for_each_vector(0, count, [=](int64_t i, auto lanes) {
      store(load(values + i, lanes), static_cast<T*>(out) + i, lanes);
    });
  });
}

}  // namespace
}  // namespace jq::cpu
