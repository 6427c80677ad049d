// What the ragged product and the mixture of experts share.
#pragma once

#include "core/params/experts.h"
#include "ops/product.h"
#include "ops/workspace.h"

namespace jq {

inline Status as_integers(const Operand& operand, int64_t size, IntVector& vector) {
  JQ_TRY(check_dense(operand, {DType::kInt32, DType::kInt64}, size));
  vector = {operand->data, operand->dtype};
  return {};
}

// [experts, N, K] or its panels, after a layer axis if there is an index.
struct ExpertWeight {
  Operand codes, scale, sums;

  // `p` has its K, layout and flags. `n` is the N of panels.
  Status read(const Operand& index, int64_t n, bool zero_point, MatmulParams& p,
              int& experts) const {
    JQ_TRY(require(codes));
    const bool in_rows = p.b_layout == Layout::kRows;
    const int rank = in_rows ? 3 : 4;
    JQ_REQUIRE(codes->rank() == rank + bool(index), codes.error("has the wrong number of axes"));
    JQ_REQUIRE(std::ranges::count(kCodes, codes->dtype), codes.error("must be int8 or fp8"));
    JQ_TRY(as_index(index, codes->shape[0], p.stack));
    const int64_t count = codes->size_from_end(rank - 1);
    const int64_t matrices = saturating_product(p.stack.size, count);
    JQ_REQUIRE(0 < matrices && matrices <= kMaxExtent, codes.error("has no experts, or too many"));
    experts = int(count);
    if (in_rows) {
      JQ_TRY(as_matrix(codes, kCodes, p.b));
      JQ_REQUIRE(codes->columns() >= p.k, codes.error("has rows shorter than K"));
      p.n = codes->size_from_end(1);
      p.b_matrix_stride = p.n * p.b.stride;
    } else {
      JQ_TRY(read_panels(codes, codes->dtype, matrices, n, p));
    }
    return read_weight_tables(scale, sums, zero_point, matrices, p);
  }

  // For an aligned copy of one layer, if the rows cannot all be aligned where they are.
  void take_scratch(Workspace& workspace, int experts, MatmulParams& p) const {
    if (p.b_layout != Layout::kRows || codes->columns() % kOperandAlignment == 0) return;
    p.b_scratch = workspace.matrix(experts * p.n, p.k, p.b.dtype);
  }
};

// Gives the product `a` and its tables as scratch, for a quantiser to fill.
inline void take_activations(Workspace& workspace, bool zero_point, MatmulParams& p) {
  p.a = workspace.matrix(p.m, p.k, p.b.dtype);
  p.a_scale = {workspace.vector<float>(p.m * scales_in_a_row(p)), scales_in_a_row(p)};
  if (zero_point) p.a_zero_point = {workspace.vector<int32_t>(p.m), 1};
}

}  // namespace jq
