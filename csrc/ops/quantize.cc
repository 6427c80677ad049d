#include "core/params/quantize.h"

#include "ops/operation.h"

namespace jq {
namespace {

// In the order of the enumeration.
constexpr std::string_view kProducerNames[] = {"plain", "silu_mul", "rms_norm", "add_rms_norm"};

// The transposing kernels serve the weight schemes alone.
Status check_transposed(const QuantizeParams& p, int64_t matrix_rows) {
  const Grouping& g = p.grouping;
  JQ_REQUIRE(g.matrix_rows == matrix_rows, "each transposed matrix has scales of its own");
  const bool per_row = g.group_rows == 1 && g.groups_across == 1;
  const bool blocks = g.group_rows == std::min<int64_t>(matrix_rows, kScaleBlock) &&
                      g.group_columns == std::min<int64_t>(p.columns, kScaleBlock);
  JQ_REQUIRE(p.measures() && !p.zero_point && (per_row || blocks),
             "a transposed quantisation is dynamic, symmetric, and per row or per block");
  return {};
}

struct Quantize : Arguments {
  Operand x = input("x"), second = input("second"), weight = input("weight");
  Operand scale = input("scale"), zero_point = input("zero_point");
  Operand amax_limit = input("amax_limit"), low = input("low"), high = input("high");
  Operand codes = output("codes"), out_scale = output("out_scale");
  Operand out_zero_point = output("out_zero_point"), total = output("total");

  std::string_view rule = option("rule", "int8_dynamic"), producer = option("producer", "plain");
  int64_t group_rows = option("group_rows", 1), group_columns = option("group_columns", -1);
  double eps = option("eps", 0.0);
  double amax_floor = option("amax_floor", kAmaxFloor), amax_cap = option("amax_cap", INFINITY);
  bool transposed = option("transposed", false), power_of_two = option("power_of_two", false);
  int64_t stack_axes = option("stack_axes", 0);  // not read: the scale's shape says the same

  Status run(const auto& backend) const {
    QuantizeParams p = {.transposed = transposed,
                        .power_of_two = power_of_two,
                        .eps = float(eps),
                        .bounds = {float(amax_floor), float(amax_cap)}};
    JQ_TRY(as_choice("producer", producer, kProducerNames, p.producer));
    JQ_TRY(as_choice("rule", rule, kRuleNames, p.rule));
    JQ_REQUIRE(!power_of_two || (is_fp8(p.rule) && !is_static(p.rule)),
               "power_of_two needs a dynamic fp8 rule");
    JQ_TRY(require(codes));
    p.rows = codes->rows();
    p.columns = codes->columns();
    JQ_TRY(as_output(codes, {code_dtype(p.rule)}, p.rows, p.columns, p.codes));
    JQ_TRY(read_producer(p));
    JQ_TRY(read_scales(p));
    if (!p.rows || !p.columns) p.rows = p.columns = 0;  // only the scales are left to do
    if (!p.grouping.count) return {};
    if (transposed && p.rows) JQ_TRY(check_transposed(p, codes->size_from_end(1)));
    return backend.run(p);
  }

  Status read_producer(QuantizeParams& p) const {
    if (transposed) {
      JQ_REQUIRE(p.producer == Producer::kPlain, "a producer cannot be transposed");
      const int64_t rows = saturating_product(codes->matrices(), p.columns);
      return as_matrix(x, kFloats, rows, codes->size_from_end(1), p.x);
    }
    if (p.producer == Producer::kSiluMul && !second) {
      JQ_TRY(as_matrix(x, kFloats, p.rows, 2 * p.columns, p.x));
      p.second = p.x;
      p.second.data = static_cast<char*>(p.x.data) + p.columns * size_of(p.x.dtype);
      return {};
    }

    JQ_TRY(as_matrix(x, kFloats, p.rows, p.columns, p.x));
    if (has_two_inputs(p.producer)) {
      JQ_TRY(as_matrix(second, {p.x.dtype}, p.rows, p.columns, p.second));
    }
    if (!normalises(p.producer)) return {};
    JQ_TRY(require(weight));
    JQ_TRY(as_optional_vector(weight, p.columns, p.weight));
    if (p.producer != Producer::kAddRmsNorm) return {};
    return as_output(total, {p.x.dtype}, p.rows, p.columns, p.sum);
  }

  Status read_scales(QuantizeParams& p) const {
    const Operand& scales = is_static(p.rule) ? scale : out_scale;
    const Operand& zero_points = is_static(p.rule) ? zero_point : out_zero_point;
    JQ_TRY(as_grouping(group_rows, group_columns, *codes, scales, p.grouping));
    JQ_REQUIRE(bool(zero_points) == has_zero_point(p.rule), "zero_point does not suit the rule");
    JQ_TRY(as_optional_pointer(scales, p.grouping.count, p.scale));
    JQ_TRY(as_optional_pointer(zero_points, p.grouping.count, p.zero_point));
    JQ_TRY(as_optional_pointer(amax_limit, 1, p.amax_limit));

    JQ_REQUIRE(!(high && is_static(p.rule)), "a static rule takes no range");
    JQ_REQUIRE(bool(low) == (high && zero_points), "low goes with high and a zero point");
    JQ_TRY(as_optional_pointer(low, p.grouping.count, p.given_low));
    return as_optional_pointer(high, p.grouping.count, p.given_high);
  }
};

struct Dequantize : Arguments {
  Operand values = input("values"), scale = input("scale"), zero_point = input("zero_point");
  Operand out = output("out");

  int64_t group_rows = option("group_rows", 1), group_columns = option("group_columns", -1);
  std::string_view dtype = option("dtype", "");  // not read: `out` has it

  Status run(const auto& backend) const {
    DequantizeParams p{};
    JQ_TRY(as_matrix(values, kCodes, p.codes));
    p.rows = values->rows();
    p.columns = values->columns();
    JQ_TRY(as_output(out, kFloats, p.rows, p.columns, p.out));
    JQ_TRY(as_grouping(group_rows, group_columns, *values, scale, p.grouping));
    JQ_TRY(as_optional_pointer(scale, p.grouping.count, p.scale));
    JQ_TRY(as_optional_pointer(zero_point, p.grouping.count, p.zero_point));
    return p.rows && p.columns ? backend.run(p) : Status{};
  }
};

const Registration<Quantize> kQuantize("quantize", 1);
const Registration<Dequantize> kDequantize("dequantize", 1);

}  // namespace
}  // namespace jq
