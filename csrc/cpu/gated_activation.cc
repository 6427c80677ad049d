#include <algorithm>

#include "cpu/backend.h"
#include "cpu/level.h"

namespace jq::cpu {

template <>
Status CpuBackend::run(const GatedActivationParams& p) const {
  JQ_TRY(check_level());
  constexpr int64_t kTaskSize = 1 << 14;
  const int64_t height = ceil_div(kTaskSize, p.columns), across = ceil_div(p.columns, kTaskSize);
  const auto gated = kernels().gated;
  const Team team(threading_, 1.0 * p.rows * p.columns);
  team.run(ceil_div(p.rows, height) * across, [&](int64_t task, int) {
    const int64_t first_row = task / across * height, begin = task % across * kTaskSize;
    for (int64_t row = first_row; row < std::min(p.rows, first_row + height); ++row) {
      gated(p.activation, address(p.gate, row, begin), address(p.up, row, begin), p.out.dtype,
            std::min(kTaskSize, p.columns - begin), address(p.out, row, begin));
    }
  });
  return {};
}

}  // namespace jq::cpu
