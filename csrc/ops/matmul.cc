#include <tuple>

#include "ops/checks.h"
#include "ops/operations.h"

namespace jq {
namespace {

// `QuantizeOptions` has the same default. Stored programs call `linear` with no such option.
constexpr float kAmaxFloor = 1e-10f;

struct Operands {
  Operand a_scale, a_zero_point, b, b_scale, b_sums, bias, index, out, b_scratch;
};

// A table has `rows` x `columns` entries for each matrix; without blocks, one row may serve all.
template <class T>
Status as_table(const char* name, const Operand& operand, bool stacked, int64_t rows,
                const MatmulParams& p, Table<T>& table) {
  JQ_REQUIRE(operand, std::string(name) + " is missing");
  const int64_t columns = p.block_scaled ? ceil_div<int64_t>(p.k, kScaleBlock) : 1;
  const int64_t matrices = stacked ? operand->matrices() : 1;
  const int64_t own_rows = stacked ? operand->size_from_end(1) : operand->rows();
  JQ_REQUIRE((own_rows == rows || (own_rows == 1 && !p.block_scaled)) &&
                 (matrices == 1 || matrices == p.stack.size),
             std::string(name) + " does not fit its operand");
  JQ_TRY(as_optional_pointer(name, operand, matrices * own_rows * columns, table.data));
  table.row_stride = own_rows == 1 ? 0 : columns;
  table.matrix_stride = matrices == 1 ? 0 : own_rows * columns;
  return {};
}

Status as_scratch(const char* name, const Operand& operand, int64_t rows, const MatmulParams& p,
                  Matrix& scratch) {
  if (!operand) return {};
  const int64_t columns = round_up<int64_t>(p.k, kOperandAlignment);
  JQ_TRY(check_dense(name, operand, {p.a.dtype}, rows * columns));
  scratch = {operand->data, columns, p.a.dtype};
  JQ_REQUIRE(scratch.rows_aligned(kOperandAlignment), std::string(name) + " is not aligned");
  return {};
}

// The first operand sets M and K.
Status read_first(const char* name, const Operand& operand, DTypes dtypes, Matrix& matrix,
                  MatmulParams& p) {
  JQ_TRY(as_matrix(name, operand, dtypes, matrix));
  p.m = operand->rows();
  p.k = operand->columns();
  return {};
}

// Float activations are quantised into `codes`, which become the product's `a`, and `scale`.
Status read_room_for_codes(const Operand& codes, const Operand& scale, DTypes dtypes,
                           int64_t columns, MatmulParams& p) {
  JQ_REQUIRE(scale && scale->rows() == p.m, "a_scale must have a row for each row of codes");
  return as_output("codes", codes, dtypes, p.m, columns, p.a);
}

Status read_rows(const Operands& in, MatmulParams& p) {
  JQ_TRY(as_matrix("b", in.b, {p.a.dtype}, p.b));
  JQ_REQUIRE(in.b->columns() >= p.k, "the rows of b are shorter than those of a");
  JQ_TRY(as_stack(in.index, *in.b, p.stack, p.n));
  p.b_matrix_stride = p.stack.size > 1 ? p.n * p.b.stride : 0;
  return as_scratch("b_scratch", in.b_scratch, p.n, p, p.b_scratch);
}

// `b` is [panels, runs, the elements of a run], with a leading axis if it is a stack.
Status read_panels(const Operands& in, const Options& options, MatmulParams& p) {
  JQ_TRY(options.read("n", p.n));
  JQ_REQUIRE(0 <= p.n && p.n <= kMaxExtent, "N is out of range");
  const int64_t depth = round_up<int64_t>(p.k, kPanelDepthMultiple);
  JQ_TRY(as_index(in.index, in.b->size_from_end(3), p.stack));
  p.b_matrix_stride = round_up<int64_t>(p.n, kPanelWidth) * depth;
  JQ_REQUIRE(in.b->size() / p.stack.size == p.b_matrix_stride, "b was packed for another N or K");
  p.b = {in.b->data, depth, in.b->dtype};
  return check_dense("b", in.b, {in.b->dtype}, p.stack.size * p.b_matrix_stride);
}

Status read_scales(const Operands& in, const Options& options, MatmulParams& p) {
  int64_t block_scaled;
  JQ_TRY(options.read("block_scaled", block_scaled));
  p.block_scaled = block_scaled;
  const bool int8 = p.a.dtype == DType::kInt8;
  JQ_REQUIRE(!int8 || p.k <= kMaxInt8Depth, "K is past the int8 limit of 131071");
  JQ_REQUIRE(!int8 || !p.block_scaled, "block scales need fp8");

  const int64_t b_scale_rows = p.block_scaled ? ceil_div<int64_t>(p.n, kScaleBlock) : p.n;
  JQ_TRY(as_table("a_scale", in.a_scale, false, p.m, p, p.a_scale));
  JQ_TRY(as_table("b_scale", in.b_scale, true, b_scale_rows, p, p.b_scale));
  if (in.a_zero_point) {
    JQ_REQUIRE(int8, "a zero point needs int8");
    JQ_TRY(as_table("a_zero_point", in.a_zero_point, false, p.m, p, p.a_zero_point));
    JQ_TRY(as_table("b_sums", in.b_sums, true, p.n, p, p.b_sums));
  }
  return {};
}

Status read_bias_and_out(const Operands& in, MatmulParams& p) {
  JQ_TRY(as_optional_vector("bias", in.bias, p.n, p.bias));
  return as_output("out", in.out, kFloats, p.m, p.n, p.out);
}

// Fills in the rest of `p`, whose `a`, `m` and `k` are set.
Status read_product(const Operands& in, const Options& options, MatmulParams& p) {
  int64_t fast_accum;
  JQ_TRY(options.read("fast_accum", fast_accum));
  p.fast_accum = fast_accum;
  JQ_TRY(read_rows(in, p));
  JQ_TRY(read_scales(in, options, p));
  return read_bias_and_out(in, p);
}

// Quantises `x` into the product's `a`, per row or per 128 columns.
QuantizeParams activation_quantizer(Matrix x, const MatmulParams& p) {
  const int64_t group_columns = p.block_scaled ? kScaleBlock : p.k;
  const int64_t groups_across = p.block_scaled ? ceil_div(p.k, group_columns) : 1;
  return {.producer = Producer::kPlain,
          .rule = p.a.dtype == DType::kInt8 ? Rule::kInt8Dynamic
                  : p.block_scaled          ? Rule::kFp8Group
                                            : Rule::kFp8Row,
          .rows = p.m,
          .columns = p.k,
          .grouping = {p.m, 1, group_columns, p.m, groups_across, p.m * groups_across},
          .x = x,
          .bounds = {kAmaxFloor, INFINITY},
          .codes = p.a,
          .scale = const_cast<float*>(p.a_scale.data)};
}

}  // namespace

Status scaled_matmul(const Call& call, const Backend& backend) {
  const auto& o = call.operands;
  const auto& [a, a_scratch] = std::tie(o[0], o[9]);
  const Operands in = {o[1], o[2], o[3], o[4], o[5], o[6], o[7], o[8], o[10]};

  MatmulParams p{};
  std::string_view plan;
  JQ_TRY(call.options.read("plan", plan));
  JQ_TRY(read_first("a", a, kCodes, p.a, p));
  JQ_TRY(as_scratch("a_scratch", a_scratch, p.m, p, p.a_scratch));
  JQ_TRY(read_product(in, call.options, p));
  return p.m && p.n ? backend.matmul(p, plan) : Status{};
}

// One operation, and not two, so that the product can start while the quantiser runs.
Status linear(const Call& call, const Backend& backend) {
  const auto& o = call.operands;
  const auto& [x, codes] = std::tie(o[0], o[6]);
  const Operands in = {.a_scale = o[7],
                       .b = o[1],
                       .b_scale = o[2],
                       .bias = o[3],
                       .index = o[4],
                       .out = o[5],
                       .b_scratch = o[8]};

  MatmulParams p{};
  Matrix activations;
  std::string_view plan;
  JQ_TRY(call.options.read("plan", plan));
  JQ_TRY(read_first("x", x, kFloats, activations, p));
  const int64_t aligned_k = round_up<int64_t>(p.k, kOperandAlignment);
  JQ_TRY(read_room_for_codes(codes, in.a_scale, kCodes, aligned_k, p));
  JQ_TRY(read_product(in, call.options, p));
  if (!p.m || !p.n) return {};

  const QuantizeParams quantizer = activation_quantizer(activations, p);
  if (quantizer.grouping.count) JQ_TRY(backend.quantize(quantizer));
  p.b_is_ready = quantizer.grouping.count > 0;
  return backend.matmul(p, plan);
}

// `scaled_matmul`, `linear` or a float product, by the dtypes of `a` and `b`.
Status panel_matmul(const Call& call, const Backend& backend) {
  const auto& o = call.operands;
  const auto& [a, codes, codes_scale] = std::tie(o[0], o[9], o[10]);
  Operands in = {o[1], o[2], o[3], o[4], o[5], o[6], o[7], o[8]};

  MatmulParams p{};
  Matrix activations;
  int64_t cache_size;
  JQ_TRY(call.options.read("cache_size", cache_size));
  JQ_REQUIRE(cache_size > 0, "cache_size must be positive");
  JQ_REQUIRE(in.b, "b is missing");
  const DType weight = in.b->dtype;
  const bool scaled = weight == DType::kInt8 || weight == DType::kFp8;
  if (!scaled) JQ_TRY(check_dense("b", in.b, kFloats, in.b->size()));
  const bool quantises = scaled && !in.a_scale;
  if (quantises) {
    in.a_scale = codes_scale;
    JQ_TRY(read_first("a", a, kFloats, activations, p));
    JQ_TRY(read_room_for_codes(codes, in.a_scale, {weight}, p.k, p));
  } else {
    JQ_TRY(scaled ? read_first("a", a, {weight}, p.a, p) : read_first("a", a, kFloats, p.a, p));
  }
  JQ_TRY(read_panels(in, call.options, p));
  if (scaled) JQ_TRY(read_scales(in, call.options, p));
  JQ_TRY(read_bias_and_out(in, p));
  if (!p.m || !p.n) return {};

  if (quantises) {
    const QuantizeParams quantizer = activation_quantizer(activations, p);
    if (quantizer.grouping.count) JQ_TRY(backend.quantize(quantizer));
  }
  return backend.panel_matmul(p, cache_size);
}

}  // namespace jq
