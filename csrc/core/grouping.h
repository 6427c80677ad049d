#pragma once

#include "core/types.h"

namespace jq {

// Says which scale serves each element. The rows of an array form one or more matrices, each cut
// into groups of `group_rows` x `group_columns`; scales are numbered in row-major order.
struct Grouping {
  int64_t matrix_rows = 1;
  int64_t group_rows = 1;
  int64_t group_columns = 1;
  int64_t groups_down = 1;  // in one matrix
  int64_t groups_across = 1;
  int64_t count = 1;  // in the whole array

  // There are fewer than 2^31 rows and columns, and a 32-bit division is much the cheaper.
  JQ_INLINE int64_t first_group_of_row(int64_t row) const {
    if (group_rows == 1) return row * groups_across;
    if (count == groups_across) return 0;
    const uint32_t matrix = uint32_t(row) / uint32_t(matrix_rows);
    const uint32_t band = uint32_t(row - matrix * matrix_rows) / uint32_t(group_rows);
    return (matrix * groups_down + band) * groups_across;
  }

  JQ_INLINE int64_t group_of_column(int64_t column) const {
    return groups_across == 1 ? 0 : uint32_t(column) / uint32_t(group_columns);
  }
};

}  // namespace jq
