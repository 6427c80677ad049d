#include "ops/checks.h"

namespace jq {
namespace {

Status check_type(const Operand& operand, DTypes dtypes) {
  JQ_TRY(require(operand));
  JQ_REQUIRE(std::ranges::find(dtypes, operand->dtype) != dtypes.end(),
             operand.error("has the wrong dtype"));
  JQ_REQUIRE(is_aligned(operand->data, size_of(operand->dtype)),
             operand.error("is not aligned to the size of its elements"));
  JQ_REQUIRE(operand->data || operand->size() == 0, operand.error("has no memory"));
  return {};
}

// The one stride that steps through all the rows, if there is one.
std::optional<int64_t> row_stride(const Array& array) {
  if (!array.strides || array.size() == 0) return array.columns();
  if (array.columns() > 1 && array.strides[array.rank() - 1] != 1) return std::nullopt;

  int64_t stride = array.columns();
  int64_t rows_below = 1;
  for (int axis = array.rank() - 2; axis >= 0; --axis) {
    if (array.shape[axis] == 1) continue;
    if (rows_below == 1) stride = array.strides[axis];
    if (stride < 0 || array.strides[axis] != stride * rows_below) return std::nullopt;
    rows_below *= array.shape[axis];
  }
  return stride;
}

// A whole axis has one group even when it is empty.
int64_t group_count(int64_t size, int64_t tile) { return tile < 0 ? 1 : ceil_div(size, tile); }

int64_t group_size(int64_t size, int64_t tile) {
  return std::max<int64_t>(1, tile < 0 ? size : std::min(size, tile));
}

}  // namespace

Status as_matrix(const Operand& operand, DTypes dtypes, Matrix& matrix) {
  JQ_TRY(check_type(operand, dtypes));
  JQ_REQUIRE(operand->rows() <= kMaxExtent && operand->columns() <= kMaxExtent,
             operand.error("has more than " + std::to_string(kMaxExtent) + " rows or columns"));
  const std::optional<int64_t> stride = row_stride(*operand);
  JQ_REQUIRE(stride, operand.error("must have contiguous, evenly spaced rows"));
  matrix = {operand->data, *stride, operand->dtype};
  return {};
}

Status as_matrix(const Operand& operand, DTypes dtypes, int64_t rows, int64_t columns,
                 Matrix& matrix) {
  JQ_TRY(as_matrix(operand, dtypes, matrix));
  JQ_REQUIRE(
      operand->rows() == rows && operand->columns() == columns,
      operand.error("must have " + std::to_string(rows) + " rows of " + std::to_string(columns)));
  return {};
}

Status as_output(const Operand& operand, DTypes dtypes, int64_t rows, int64_t columns,
                 Matrix& matrix) {
  JQ_TRY(as_matrix(operand, dtypes, rows, columns, matrix));
  JQ_REQUIRE(matrix.stride >= columns, operand.error("has rows that overlap"));
  return {};
}

Status check_dense(const Operand& operand, DTypes dtypes, int64_t size) {
  JQ_TRY(check_type(operand, dtypes));
  JQ_REQUIRE(operand->size() == size,
             operand.error("must have " + std::to_string(size) + " elements"));
  JQ_REQUIRE(row_stride(*operand) == operand->columns(), operand.error("must be contiguous"));
  return {};
}

Status as_optional_vector(const Operand& operand, int64_t size, FloatVector& vector) {
  vector = {};
  if (!operand) return {};
  JQ_TRY(check_dense(operand, kFloats, size));
  vector = {operand->data, operand->dtype};
  return {};
}

Status as_grouping(int64_t tile_rows, int64_t tile_columns, const Array& codes,
                   const Operand& scale, Grouping& grouping) {
  for (const int64_t tile : {tile_rows, tile_columns}) {
    JQ_REQUIRE(tile == -1 || (tile > 0 && tile <= kMaxExtent), "a group's side is out of range");
  }
  JQ_TRY(require(scale));

  // A scale with fewer matrices than the codes is shared by consecutive ones.
  const int64_t matrices = scale->matrices();
  const int64_t matrix_rows = matrices ? codes.rows() / matrices : 0;
  grouping = {.matrix_rows = std::max<int64_t>(1, matrix_rows),
              .group_rows = group_size(matrix_rows, tile_rows),
              .group_columns = group_size(codes.columns(), tile_columns),
              .groups_down = group_count(matrix_rows, tile_rows),
              .groups_across = group_count(codes.columns(), tile_columns)};
  grouping.count = saturating_product(matrices * grouping.groups_down, grouping.groups_across);
  JQ_REQUIRE(matrices * matrix_rows == codes.rows() && scale->size() == grouping.count,
             "scale must have one entry for each group");
  return {};
}

Status as_index(const Operand& index, int64_t matrices, StackIndex& stack) {
  if (!index) return {};
  JQ_TRY(check_dense(index, {DType::kInt32, DType::kInt64}, 1));
  JQ_REQUIRE(matrices > 0, "index has no matrix to pick: the stack is empty");
  stack = {index->data, index->dtype, matrices};
  return {};
}

Status as_stack(const Operand& index, const Array& codes, StackIndex& stack, int64_t& rows) {
  rows = index ? codes.size_from_end(1) : codes.rows();
  return as_index(index, codes.matrices(), stack);
}

}  // namespace jq
