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

  JQ_INLINE int64_t first_group_of_row(int64_t row) const {
    if (group_rows == 1) return row * groups_across;
    if (count == groups_across) return 0;
    return (row / matrix_rows * groups_down + row % matrix_rows / group_rows) * groups_across;
  }

  JQ_INLINE int64_t group_of_column(int64_t column) const {
    // A row has fewer than 2^31 columns, and a 32-bit division is much the cheaper.
    return groups_across == 1 ? 0 : uint32_t(column) / uint32_t(group_columns);
  }
};

}  // namespace jq
