// Turns a product's activations into the `Form` that its engine multiplies by.
#pragma once

#include "cpu/kernels/formats.h"

namespace jq::cpu {
namespace {

void prepare_int8(const int8_t* a, int count, Form form, std::byte* out) {
  if (form == Form::kUint8) {
    for (int i = 0; i < count; ++i) out[i] = std::byte(a[i] ^ 0x80);
    return;
  }
  int i = 0;
  for (; i + int(sizeof(Bytes)) <= count; i += sizeof(Bytes)) {
    const Shorts codes = read<Shorts>(a + i);
    Bytes pairs[2];
    interleave<4>(Bytes(Shorts(Ushorts(codes) << 8) >> 8), Bytes(codes >> 8), pairs[0], pairs[1]);
    scatter_lanes(pairs[0], out + 2 * i, 32);
    scatter_lanes(pairs[1], out + 2 * i + 16, 32);
  }
  for (; i < round_up(count, 4); ++i) {
    const int place = (i & ~3) | (i & 1) << 1 | (i & 2) >> 1;
    write(int16_t(i < count ? a[i] : 0), out + 2 * place);
  }
}

template <class T>
void prepare_fp8(const Fp8* a, int count, T* out) {
  for_each_vector(
      0, count, [=](int64_t i, auto lanes) { store(load(a + i, lanes) * 256.0f, out + i, lanes); });
}

JQ_KERNEL void prepare(const void* a, DType dtype, int count, int depth, Form form,
                       std::byte* out) {
  memset(out + count * size_of(form), form == Form::kUint8 ? 0x80 : 0,
         (depth - count) * size_of(form));
  if (count == 0) return;
  const Fp8* fp8 = static_cast<const Fp8*>(a);
  if (form == Form::kInt8 || (form == Form::kBfloat16 && dtype == DType::kBfloat16)) {
    memcpy(out, a, count * size_of(form));
  } else if (dtype == DType::kInt8) {
    prepare_int8(static_cast<const int8_t*>(a), count, form, out);
  } else if (dtype != DType::kFp8) {
    to_float32(a, dtype, count, reinterpret_cast<float*>(out));
  } else if (form == Form::kBfloat16) {
    prepare_fp8(fp8, count, reinterpret_cast<Bfloat16*>(out));
  } else {
    prepare_fp8(fp8, count, reinterpret_cast<float*>(out));
  }
}

}  // namespace
}  // namespace jq::cpu
