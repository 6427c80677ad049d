#include <algorithm>

#include "core/params/weights.h"
#include "cpu/backend.h"
#include "cpu/level.h"
#include "cpu/prefetch.h"

namespace jq::cpu {

template <>
Status CpuBackend::run(const SumRowsParams& p) const {
  JQ_TRY(check_level());
  constexpr int64_t kTaskBytes = 1 << 17;
  const int64_t offset = p.stack.read() * p.matrix_stride;
  const int64_t height = round_up<int64_t>(ceil_div(kTaskBytes, p.columns + 1), kStreams);
  const Team team(threading_, 0.05 * p.rows * p.columns);
  team.run(ceil_div(p.rows, height), [&](int64_t task, int) {
    const int64_t row = task * height;
    kernels().sum_rows(p.codes.row<int8_t>(row) + offset, p.codes.stride,
                       std::min(height, p.rows - row), p.columns, p.sums + row);
  });
  return {};
}

template <>
Status CpuBackend::run(const TransposeParams& p) const {
  JQ_TRY(check_level());
  constexpr int64_t kHeight = 64, kWidth = 1024;
  const int64_t down = ceil_div(p.rows, kHeight);
  const Team team(threading_, 0.3 * p.rows * p.columns);
  team.run(down * ceil_div(p.columns, kWidth), [&](int64_t task, int) {
    const int64_t row = task % down * kHeight, column = task / down * kWidth;
    kernels().transpose(p.codes.row<std::byte>(row) + column, p.codes.stride,
                        std::min(kHeight, p.rows - row), std::min(kWidth, p.columns - column), 1,
                        p.out.row<std::byte>(column) + row, p.out.stride);
  });
  return {};
}

}  // namespace jq::cpu
