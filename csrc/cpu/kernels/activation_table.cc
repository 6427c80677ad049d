#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace jq::cpu {
namespace {

float silu(float gate) { return gate / (1.0f + float(std::exp(-double(gate)))); }

float gelu_tanh(float gate) {
  const double wide = gate;
  return float(wide / (1 + std::exp(-wide * (kGeluLinear + kGeluCubic * wide * wide))));
}

const uint16_t* make_table(float (*function)(float), DType dtype) {
  constexpr int kCount = 1 << 16;
  std::vector<float> values(kCount);
  uint16_t* table = new uint16_t[kCount];  // never freed: a call may outlive the main thread
  std::iota(table, table + kCount, 0);
  kPortableKernels.to_float32(table, dtype, kCount, values.data());
  for (float& gate : values) gate = function(gate);
  kPortableKernels.from_float32(values.data(), kCount, dtype, table);
  return table;
}

template <float (*kFunction)(float)>
const uint16_t* table_of(DType dtype) {
  if (dtype == DType::kFloat16) {
    static const uint16_t* table = make_table(kFunction, dtype);
    return table;
  }
  static const uint16_t* table = make_table(kFunction, dtype);
  return table;
}

}  // namespace

const uint16_t* activation_table(Activation activation, DType dtype) {
  switch (activation) {
    case Activation::kSilu: return table_of<silu>(dtype);
    case Activation::kGeluTanh: return table_of<gelu_tanh>(dtype);
  }
  no_kernel_for("activation");
}

}  // namespace jq::cpu
