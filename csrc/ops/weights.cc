// Operations that prepare a weight for the product.
#include <tuple>

#include "ops/checks.h"
#include "ops/operations.h"

namespace jq {

Status sum_rows(const Call& call, const Backend& backend) {
  const auto& o = call.operands;
  const auto& [codes, index, sums] = std::tie(o[0], o[1], o[2]);

  SumRowsParams p{};
  JQ_TRY(as_matrix("codes", codes, {DType::kInt8}, p.codes));
  JQ_TRY(as_stack(index, *codes, p.stack, p.rows));
  p.columns = codes->columns();
  p.matrix_stride = p.rows * p.codes.stride;
  JQ_REQUIRE(sums, "sums is missing");
  JQ_TRY(as_optional_pointer("sums", sums, p.rows, p.sums));
  return p.rows ? backend.sum_rows(p) : Status{};
}

Status transpose(const Call& call, const Backend& backend) {
  const auto& o = call.operands;
  const auto& [codes, out] = std::tie(o[0], o[1]);

  TransposeParams p{};
  JQ_TRY(as_matrix("codes", codes, kCodes, p.codes));
  p.rows = codes->rows();
  p.columns = codes->columns();
  JQ_TRY(as_output("out", out, {p.codes.dtype}, p.columns, p.rows, p.out));
  return p.rows && p.columns ? backend.transpose(p) : Status{};
}

}  // namespace jq
