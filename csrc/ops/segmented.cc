// The product whose experts each sum over their own segment of K.
#include "core/params/experts.h"
#include "ops/operation.h"
#include "ops/product.h"

namespace jq {
namespace {

struct SegmentedMatmul : Arguments {
  Operand a = input("a"), a_scale = input("a_scale"), b = input("b"), b_scale = input("b_scale");
  Operand starts = input("starts"), lengths = input("lengths"), out = output("out");

  bool block_scaled = option("block_scaled", false);
  std::string_view plan = option("plan", "");  // overrides the choice of kernel, for tests
  std::string_view out_dtype = option("out_dtype", "");  // not read: `out` has it

  Status run(const auto& backend) const {
    SegmentedMatmulParams params{};
    MatmulParams& p = params.product;
    p.block_scaled = p.b_in_runs = block_scaled;
    JQ_TRY(read_layout(backend, "rows", /*cache_size=*/128, p));
    JQ_TRY(as_matrix(a, kCodes, p.a));
    p.m = a->rows();
    p.k = a->columns();
    JQ_REQUIRE(p.k > 0 && p.k % kScaleBlock == 0, "K must be a positive multiple of 128");
    JQ_REQUIRE(p.a.dtype == DType::kFp8 || !block_scaled, "block scales need fp8");
    JQ_TRY(require(b));
    p.n = b->rows();
    JQ_TRY(as_matrix(b, {p.a.dtype}, p.n, p.k, p.b));

    JQ_TRY(require(starts));
    JQ_TRY(require(lengths));
    const int64_t experts = starts->size();
    JQ_REQUIRE(experts <= kMaxExtent, starts.error("has too many experts"));
    params.experts = int(experts);
    params.segments.all_steps = int(p.k / kScaleBlock);
    JQ_TRY(as_optional_pointer(starts, experts, params.segments.starts));
    JQ_TRY(as_optional_pointer(lengths, experts, params.segments.lengths));
    JQ_TRY(as_output(out, kFloats, experts * p.m, p.n, p.out));
    if (!experts || !p.m || !p.n) return {};
    JQ_TRY(as_table(a_scale, block_scaled ? 1 : experts, p.m, p, p.a_scale));
    JQ_TRY(as_table(b_scale, block_scaled ? 1 : experts, p.n, p, p.b_scale));
    return backend.segmented_matmul(params, plan);
  }
};

const Registration<SegmentedMatmul> kSegmentedMatmul("segmented_matmul", 1);

}  // namespace
}  // namespace jq
