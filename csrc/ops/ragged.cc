// The product whose groups of rows each meet their own expert.
#include "ops/experts.h"
#include "ops/operation.h"

namespace jq {
namespace {

// Without `a_scale`, `a` is float, and is quantised into the workspace.
struct RaggedMatmul : Arguments {
  Operand a = input("a"), a_scale = input("a_scale"), a_zero_point = input("a_zero_point");
  ExpertWeight b = {input("b"), input("b_scale"), input("b_sums")};
  Operand bias = input("bias"), index = input("index"), group_sizes = input("group_sizes");
  Operand out = output("out"), bytes = scratch("workspace");

  bool block_scaled = option("block_scaled", false), fast_accum = option("fast_accum", false);
  std::string_view plan = option("plan", "");  // overrides the choice of kernel, for tests
  std::string_view layout = option("layout", "rows");
  int64_t n = option("n", 0);  // of panels
  int64_t cache_size = option("cache_size", 128);
  std::string_view out_dtype = option("out_dtype", "");  // not read: `out` has it

  Status run(const auto& backend) const {
    RaggedMatmulParams params{};
    MatmulParams& p = params.product;
    p.block_scaled = block_scaled;
    p.fast_accum = fast_accum;
    JQ_TRY(read_layout(backend, layout, cache_size, p));
    JQ_TRY(as_matrix(a, a_scale ? kCodes : kFloats, p.a));
    p.m = a->rows();
    p.k = a->columns();
    JQ_TRY(b.read(index, n, bool(a_zero_point), p, params.experts));
    JQ_TRY(as_integers(group_sizes, params.experts, params.group_sizes));
    JQ_TRY(as_optional_vector(bias, params.experts * p.n, p.bias));
    JQ_TRY(as_output(out, kFloats, p.m, p.n, p.out));

    Workspace workspace(bytes);
    JQ_TRY(read_activations(workspace, p));
    b.take_scratch(workspace, params.experts, p);
    params.schedule = workspace.vector<int32_t>(schedule_size(p.m, params.experts));
    JQ_TRY(workspace.check());
    if (!p.m || !p.n) return {};
    JQ_TRY(quantize_activations(backend, p));
    return backend.ragged_matmul(params, plan);
  }

  Status read_activations(Workspace& workspace, MatmulParams& p) const {
    if (!a_scale) {
      JQ_REQUIRE(!a_zero_point, "a zero point needs a scale");
      p.x = p.a;
      take_activations(workspace, false, p);
      return {};
    }
    JQ_REQUIRE(p.a.dtype == p.b.dtype, "a and b must have the same dtype");
    if (p.b_layout == Layout::kRows && p.k % kOperandAlignment) {
      p.a_scratch = workspace.matrix(p.m, p.k, p.a.dtype);
    }
    return read_row_tables(a_scale, a_zero_point, p);
  }
};

const Registration<RaggedMatmul> kRaggedMatmul("ragged_matmul", 1);

}  // namespace
}  // namespace jq
