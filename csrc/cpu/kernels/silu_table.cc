#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace jq::cpu {
namespace {

const uint16_t* make_table(DType dtype) {
  constexpr int kCount = 1 << 16;
  std::vector<float> values(kCount);
  uint16_t* table = new uint16_t[kCount];  // never freed: a call may outlive the main thread
  std::iota(table, table + kCount, 0);
  kPortableKernels.to_float32(table, dtype, kCount, values.data());
  for (float& gate : values) gate /= 1.0f + float(std::exp(-double(gate)));
  kPortableKernels.from_float32(values.data(), kCount, dtype, table);
  return table;
}

}  // namespace

const uint16_t* silu_table(DType dtype) {
  if (dtype == DType::kFloat16) {
    static const uint16_t* table = make_table(dtype);
    return table;
  }
  static const uint16_t* table = make_table(dtype);
  return table;
}

}  // namespace jq::cpu
