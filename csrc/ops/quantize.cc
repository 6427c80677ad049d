#include <algorithm>
#include <tuple>

#include "ops/checks.h"
#include "ops/operations.h"

namespace jq {
namespace {

// In the order of the enumerations.
constexpr std::string_view kProducerNames[] = {"plain", "silu_mul", "rms_norm", "add_rms_norm"};
constexpr std::string_view kRuleNames[] = {"int8_static",  "int8_static_zero_point",
                                           "int8_dynamic", "int8_dynamic_zero_point",
                                           "fp8_static",   "fp8_tensor",
                                           "fp8_row",      "fp8_group"};

struct Operands {
  Operand x, second, weight, static_scale, static_zero_point, amax_limit, low, high;
  Operand codes, scale, zero_point, sum;
};

template <class Enum>
Status read_choice(const Options& options, const char* name,
                   std::span<const std::string_view> names, Enum& choice) {
  std::string_view text;
  JQ_TRY(options.read(name, text));
  const auto found = std::ranges::find(names, text);
  JQ_REQUIRE(found != names.end(), "unknown " + std::string(name) + " " + std::string(text));
  choice = Enum(found - names.begin());
  return {};
}

Status read_options(const Options& options, QuantizeParams& p) {
  double eps, amax_floor, amax_cap;
  int64_t transposed;
  JQ_TRY(read_choice(options, "producer", kProducerNames, p.producer));
  JQ_TRY(read_choice(options, "rule", kRuleNames, p.rule));
  JQ_TRY(options.read("eps", eps));
  JQ_TRY(options.read("amax_floor", amax_floor));
  JQ_TRY(options.read("amax_cap", amax_cap));
  JQ_TRY(options.read("transposed", transposed));
  p.eps = float(eps);
  p.bounds = {float(amax_floor), float(amax_cap)};
  p.transposed = transposed;
  return {};
}

Status read_producer(const Operands& in, QuantizeParams& p) {
  if (p.transposed) {
    JQ_REQUIRE(p.producer == Producer::kPlain, "a producer cannot be transposed");
    return as_matrix("x", in.x, kFloats, p.columns, p.rows, p.x);
  }
  if (p.producer == Producer::kSiluMul && !in.second) {
    JQ_TRY(as_matrix("x", in.x, kFloats, p.rows, 2 * p.columns, p.x));
    p.second = p.x;
    p.second.data = static_cast<char*>(p.x.data) + p.columns * size_of(p.x.dtype);
    return {};
  }

  JQ_TRY(as_matrix("x", in.x, kFloats, p.rows, p.columns, p.x));
  if (has_two_inputs(p.producer)) {
    JQ_TRY(as_matrix("second", in.second, {p.x.dtype}, p.rows, p.columns, p.second));
  }
  if (normalises(p.producer)) {
    JQ_REQUIRE(in.weight, "weight is missing");
    JQ_TRY(as_optional_vector("weight", in.weight, p.columns, p.weight));
  }
  if (p.producer == Producer::kAddRmsNorm) {
    JQ_TRY(as_output("sum", in.sum, {p.x.dtype}, p.rows, p.columns, p.sum));
  }
  return {};
}

Status read_scales(const Operands& in, const Options& options, QuantizeParams& p) {
  const Operand& scale = is_static(p.rule) ? in.static_scale : in.scale;
  const Operand& zero_point = is_static(p.rule) ? in.static_zero_point : in.zero_point;
  JQ_TRY(as_grouping(options, *in.codes, scale, p.grouping));
  JQ_REQUIRE(bool(zero_point) == has_zero_point(p.rule), "zero_point does not suit the rule");
  JQ_TRY(as_optional_pointer("scale", scale, p.grouping.count, p.scale));
  JQ_TRY(as_optional_pointer("zero_point", zero_point, p.grouping.count, p.zero_point));
  JQ_TRY(as_optional_pointer("amax_limit", in.amax_limit, 1, p.amax_limit));

  JQ_REQUIRE(!(in.high && is_static(p.rule)), "a static rule takes no range");
  JQ_REQUIRE(bool(in.low) == (in.high && zero_point), "low goes with high and a zero point");
  JQ_TRY(as_optional_pointer("low", in.low, p.grouping.count, p.given_low));
  return as_optional_pointer("high", in.high, p.grouping.count, p.given_high);
}

// The transposing kernels serve the weight schemes alone.
Status check_transposed(const QuantizeParams& p) {
  const Grouping& g = p.grouping;
  const bool per_row = g.group_rows == 1 && g.groups_across == 1;
  const bool blocks = g.group_rows == std::min<int64_t>(p.rows, kScaleBlock) &&
                      g.group_columns == std::min<int64_t>(p.columns, kScaleBlock) &&
                      g.matrix_rows == p.rows;
  JQ_REQUIRE(p.measures() && !p.zero_point && (per_row || blocks || !p.rows || !p.columns),
             "a transposed quantisation is dynamic, symmetric, and per row or per block");
  return {};
}

}  // namespace

Status quantize(const Call& call, const Backend& backend) {
  const auto& o = call.operands;
  const Operands in = {o[0], o[1], o[2], o[3], o[4], o[5], o[6], o[7], o[8], o[9], o[10], o[11]};

  QuantizeParams p{};
  JQ_TRY(read_options(call.options, p));
  JQ_REQUIRE(in.codes, "codes is missing");
  p.rows = in.codes->rows();
  p.columns = in.codes->columns();
  const DType dtype = is_fp8(p.rule) ? DType::kFp8 : DType::kInt8;
  JQ_TRY(as_output("codes", in.codes, {dtype}, p.rows, p.columns, p.codes));
  JQ_TRY(read_producer(in, p));
  JQ_TRY(read_scales(in, call.options, p));
  if (p.transposed) JQ_TRY(check_transposed(p));
  if (!p.rows || !p.columns) p.rows = p.columns = 0;  // only the scales are left to do
  return p.grouping.count ? backend.quantize(p) : Status{};
}

Status dequantize(const Call& call, const Backend& backend) {
  const auto& o = call.operands;
  const auto& [codes, scale, zero_point, out] = std::tie(o[0], o[1], o[2], o[3]);

  DequantizeParams p{};
  JQ_TRY(as_matrix("codes", codes, kCodes, p.codes));
  p.rows = codes->rows();
  p.columns = codes->columns();
  JQ_TRY(as_output("out", out, kFloats, p.rows, p.columns, p.out));
  JQ_TRY(as_grouping(call.options, *codes, scale, p.grouping));
  JQ_TRY(as_optional_pointer("scale", scale, p.grouping.count, p.scale));
  JQ_TRY(as_optional_pointer("zero_point", zero_point, p.grouping.count, p.zero_point));
  return p.rows && p.columns ? backend.dequantize(p) : Status{};
}

}  // namespace jq
