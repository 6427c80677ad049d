// What the operations that multiply share, dense and ragged alike.
#pragma once

#include "core/params/activations.h"
#include "ops/checks.h"

namespace jq {

inline constexpr std::string_view kLayoutNames[] = {"rows", "panels"};

Status read_layout(const auto& backend, std::string_view layout, int64_t cache_size,
                   MatmulParams& p) {
  JQ_TRY(as_choice("layout", layout, kLayoutNames, p.b_layout));
  JQ_REQUIRE(backend.reads(p.b_layout),
             "the weight was packed for the CPU: pack it again on this device");
  JQ_REQUIRE(cache_size > 0, "cache_size must be positive");
  p.cache_size = int(std::min<int64_t>(cache_size, INT32_MAX));
  return {};
}

// `b` is `matrices` times [panels, runs, the elements of a run], whose shape does not show N.
inline Status read_panels(const Operand& b, DType dtype, int64_t matrices, int64_t n,
                          MatmulParams& p) {
  JQ_REQUIRE(0 <= n && n <= kMaxExtent, "N is out of range");
  p.n = n;
  p.b = {b->data, round_up<int64_t>(p.k, kPanelDepthMultiple), dtype};
  p.b_matrix_stride = round_up<int64_t>(n, kPanelWidth) * p.b.stride;
  JQ_REQUIRE(b->size() / matrices == p.b_matrix_stride, b.error("was packed for another N or K"));
  return check_dense(b, {dtype}, matrices * p.b_matrix_stride);
}

// A table has `rows` rows for each of `stacked` matrices, or for them all. Without blocks, one row
// may serve all. With a `stacked` of 0, every leading axis counts rows.
template <class T>
Status as_table(const Operand& operand, int64_t stacked, int64_t rows, const MatmulParams& p,
                Table<T>& table) {
  JQ_TRY(require(operand));
  const int64_t columns = scales_in_a_row(p);
  const int64_t matrices = stacked ? operand->matrices() : 1;
  const int64_t own_rows = stacked ? operand->size_from_end(1) : operand->rows();
  JQ_REQUIRE((own_rows == rows || (own_rows == 1 && !p.block_scaled)) &&
                 (matrices == 1 || matrices == stacked),
             operand.error("does not fit its operand"));
  JQ_TRY(as_optional_pointer(operand, matrices * own_rows * columns, table.data));
  table.row_stride = own_rows == 1 ? 0 : columns;
  table.matrix_stride = matrices == 1 ? 0 : own_rows * columns;
  return {};
}

// `sums` are read if the activations have a zero point.
inline Status read_weight_tables(const Operand& scale, const Operand& sums, bool zero_point,
                                 int64_t matrices, MatmulParams& p) {
  const bool int8 = p.b.dtype == DType::kInt8;
  JQ_REQUIRE(!int8 || p.k <= kMaxInt8Depth, "K is past the int8 limit of 131071");
  JQ_REQUIRE(p.b.dtype == DType::kFp8 || !p.block_scaled, "block scales need fp8");
  JQ_REQUIRE(int8 || !zero_point, "a zero point needs int8");
  JQ_TRY(as_table(scale, matrices, ceil_div<int64_t>(p.n, channels_per_scale(p)), p, p.b_scale));
  return zero_point ? as_table(sums, matrices, p.n, p, p.b_sums) : Status{};
}

inline Status read_row_tables(const Operand& scale, const Operand& zero_point, MatmulParams& p) {
  JQ_TRY(as_table(scale, 0, p.m, p, p.a_scale));
  return zero_point ? as_table(zero_point, 0, p.m, p, p.a_zero_point) : Status{};
}

}  // namespace jq
