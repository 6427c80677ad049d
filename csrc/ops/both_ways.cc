// The quantiser of training, which gives a matrix's codes by rows and by columns.
#include "core/params/both_ways.h"

#include "ops/operation.h"

namespace jq {
namespace {

constexpr std::string_view kSpanNames[] = {"line", "run", "block"};

// `x` is a stack of matrices; or, with `table`, one matrix whose rows fall into `groups`.
Status read_runs(const Operand& x, const Operand& table, int64_t groups, Matrix& matrix,
                 int& columns, Runs& runs) {
  JQ_TRY(as_matrix(x, kFloats, matrix));
  const int64_t rows = x->size_from_end(1);
  JQ_REQUIRE(0 < rows && rows <= kMaxExtent && x->columns() > 0, "x must have rows and columns");
  columns = int(x->columns());
  runs = {nullptr, int(rows), int(ceil_div<int64_t>(rows, kScaleBlock)), int(x->matrices())};
  if (!table) return {};
  const int64_t count = table->rows();
  JQ_REQUIRE(
      x->matrices() == 1 && 0 < groups && groups <= count && count <= kMaxExtent / kScaleBlock,
      table.error("needs one matrix, and a run for each group"));
  runs.per_matrix = int(count);
  runs.groups = int(groups);
  return as_optional_pointer(table, 3 * count, runs.table);
}

struct MeasureLines : Arguments {
  Operand x = input("x"), runs = input("runs");
  Operand row_maxima = output("row_maxima"), column_maxima = output("column_maxima");

  int64_t groups = option("groups", 0);
  bool rows = option("rows", true), columns = option("columns", true);  // not read: the results say

  Status run(const auto& backend) const {
    MeasureLinesParams p{};
    JQ_TRY(read_runs(x, runs, groups, p.x, p.columns, p.runs));
    JQ_TRY(as_optional_pointer(row_maxima, x->rows(), p.row_maxima));
    JQ_TRY(as_optional_pointer(column_maxima, p.runs.groups * x->columns(), p.column_maxima));
    return p.runs.count() ? backend.run(p) : Status{};
  }
};

struct SideArguments {
  Operand maxima, codes, scale;
  std::string_view rule, span;  // no rule for a side that is not wanted
  double amax_floor;

  // `lines` counts the scales of whole lines, and `blocks` those of blocks.
  Status read(int64_t rows, int64_t columns, int64_t lines, int64_t blocks, Side& side) const {
    if (rule.empty()) return {};
    JQ_TRY(as_choice("rule", rule, kRuleNames, side.rule));
    JQ_TRY(as_choice("span", span, kSpanNames, side.span));
    JQ_REQUIRE(!is_static(side.rule) && !has_zero_point(side.rule),
               "the rule must be dynamic and symmetric");
    side.amax_floor = float(amax_floor);
    JQ_TRY(as_output(codes, {code_dtype(side.rule)}, rows, columns, side.codes));
    JQ_REQUIRE(bool(maxima) == (side.span == Span::kLine), maxima.error("goes with whole lines"));
    JQ_TRY(as_optional_pointer(maxima, lines, side.line_maxima));
    const int64_t scales[] = {lines, rows * ceil_div<int64_t>(columns, kScaleBlock), blocks};
    JQ_TRY(require(scale));
    return as_optional_pointer(scale, scales[int(side.span)], side.scale);
  }
};

struct QuantizeBothWays : Arguments {
  Operand x = input("x"), runs = input("runs");
  SideArguments by_rows = {input("row_maxima"),    output("row_codes"),
                           output("row_scale"),    option("row_rule", ""),
                           option("row_span", ""), option("row_floor", 0.0)};
  SideArguments by_columns = {input("column_maxima"),    output("column_codes"),
                              output("column_scale"),    option("column_rule", ""),
                              option("column_span", ""), option("column_floor", 0.0)};
  int64_t groups = option("groups", 0);

  Status run(const auto& backend) const {
    BothWaysParams p{};
    JQ_TRY(read_runs(x, runs, groups, p.x, p.columns, p.runs));
    const int64_t blocks = p.runs.count() * p.tiles_across();
    JQ_TRY(by_rows.read(x->rows(), p.columns, x->rows(), blocks, p.by_rows));
    JQ_TRY(by_columns.read(x->matrices() * p.columns, p.runs.depth(),
                           int64_t{p.runs.groups} * p.columns, blocks, p.by_columns));
    return blocks ? backend.run(p) : Status{};
  }
};

const Registration<MeasureLines> kMeasureLines("measure_lines", 1);
const Registration<QuantizeBothWays> kQuantizeBothWays("quantize_both_ways", 1);

}  // namespace
}  // namespace jq
