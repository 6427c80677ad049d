// Operations that prepare a weight for the product.
#include "core/params/weights.h"

#include "ops/operation.h"

namespace jq {
namespace {

struct SumRows : Arguments {
  Operand values = input("values"), index = input("index"), sums = output("sums");

  Status run(const auto& backend) const {
    SumRowsParams p{};
    JQ_TRY(as_matrix(values, {DType::kInt8}, p.codes));
    JQ_TRY(as_index(index, values->rank() > 2 ? values->shape[0] : 1, p.stack));
    p.rows = values->rows() / p.stack.size;  // of one layer, which may hold many experts
    p.columns = values->columns();
    p.matrix_stride = p.rows * p.codes.stride;
    JQ_TRY(require(sums));
    JQ_TRY(as_optional_pointer(sums, p.rows, p.sums));
    return p.rows ? backend.run(p) : Status{};
  }
};

struct Transpose : Arguments {
  Operand values = input("values"), out = output("out");

  Status run(const auto& backend) const {
    TransposeParams p{};
    JQ_TRY(as_matrix(values, kCodes, p.codes));
    p.rows = values->rows();
    p.columns = values->columns();
    JQ_TRY(as_output(out, {p.codes.dtype}, p.columns, p.rows, p.out));
    return p.rows && p.columns ? backend.run(p) : Status{};
  }
};

const Registration<SumRows> kSumRows("sum_rows", 1);
const Registration<Transpose> kTranspose("transpose", 1);

}  // namespace
}  // namespace jq
