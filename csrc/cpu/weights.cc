#include <algorithm>
#include <numeric>

#include "cpu/backend.h"

namespace jq::cpu {

Status CpuBackend::sum_rows(const SumRowsParams& p) const {
  const int64_t offset = p.stack.read() * p.matrix_stride;
  for (int64_t row = 0; row < p.rows; ++row) {
    const int8_t* codes = p.codes.row<int8_t>(row) + offset;
    p.sums[row] = int32_t(std::accumulate(codes, codes + p.columns, int64_t{0}));
  }
  return {};
}

Status CpuBackend::transpose(const TransposeParams& p) const {
  constexpr int64_t kBand = 64;  // rows whose cache lines stay in hand
  for (int64_t begin = 0; begin < p.rows; begin += kBand) {
    const int64_t end = std::min(p.rows, begin + kBand);
    for (int64_t column = 0; column < p.columns; ++column) {
      uint8_t* out = p.out.row<uint8_t>(column);
      for (int64_t row = begin; row < end; ++row) out[row] = p.codes.row<uint8_t>(row)[column];
    }
  }
  return {};
}

}  // namespace jq::cpu
