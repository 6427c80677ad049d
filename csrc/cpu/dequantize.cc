#include <algorithm>

#include "cpu/backend.h"
#include "cpu/level.h"

namespace jq::cpu {

template <>
Status CpuBackend::run(const DequantizeParams& p) const {
  JQ_TRY(check_level());
  constexpr int64_t kTaskSize = 1 << 15;
  const int64_t height = ceil_div(kTaskSize, p.columns), across = ceil_div(p.columns, kTaskSize);
  const auto decode = kernels().decode;
  const Team team(threading_, 0.25 * p.rows * p.columns);
  team.run(ceil_div(p.rows, height) * across, [&](int64_t task, int) {
    const int64_t first_row = task / across * height, begin = task % across * kTaskSize;
    const int64_t end = std::min(p.columns, begin + kTaskSize);
    for (int64_t row = first_row; row < std::min(p.rows, first_row + height); ++row) {
      const int64_t group = p.grouping.first_group_of_row(row);
      decode({address(p.codes, row), p.codes.dtype, begin, end, p.grouping.group_columns},
             p.scale + group, p.zero_point ? p.zero_point + group : nullptr, p.out.dtype,
             address(p.out, row));
    }
  });
  return {};
}

}  // namespace jq::cpu
