// Each expert's segment is a dense product of its own, which threads take in bands of rows.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/kernels/kernels.h"
#include "cpu/matmul/product.h"

namespace jq::cpu {
namespace {

constexpr int64_t kMostRows = 384;  // of a band

MatmulParams slice(const SegmentedMatmulParams& params, int expert, int64_t row, int64_t rows) {
  MatmulParams p = params.product;
  const Segment segment = params.segments.of(expert);
  const int64_t k = int64_t{segment.first} * kScaleBlock;
  const int scale_column = p.block_scaled ? segment.first : 0;
  p.a.data = address(p.a, row, k);
  p.b.data = address(p.b, 0, k);
  p.a_scale.data = p.a_scale.at(row, expert) + scale_column;
  p.b_scale.data = p.b_scale.at(0, expert) + scale_column;
  p.out.data = address(p.out, expert * p.m + row);
  p.m = rows;
  p.k = int64_t{segment.steps} * kScaleBlock;
  return p;
}

}  // namespace

Status CpuBackend::segmented_matmul(const SegmentedMatmulParams& params,
                                    std::string_view plan) const {
  JQ_TRY(check_product(plan));
  const int64_t m = params.product.m, bands = ceil_div(m, kMostRows), height = ceil_div(m, bands);
  const Team team(threading_, nanoseconds(params.product));
  team.run(params.experts * bands, [&](int64_t task, int) {
    const int64_t row = task % bands * height;
    multiply_in_task(slice(params, int(task / bands), row, std::min(height, m - row)), nullptr);
  });
  return {};
}

}  // namespace jq::cpu
