// Quantises a matrix for two products at once: one sums along its rows, and the other down its
// columns. A line is a row or a column, and a run is 128 rows.
#pragma once

#include "core/rules.h"

namespace jq {

struct Run {
  int64_t first_row;  // in the whole array
  int rows;           // at most 128
  int matrix, place;  // `place` counts the runs of one matrix
  int group;          // whose rows share the scale of a whole column
  bool opens_group;
};

// How the rows fall into runs. Without a table, each matrix of a stack is one group. With one,
// there is a single matrix whose groups are experts, and the table holds each run's first row, its
// number of rows, and its group.
struct Runs {
  const int32_t* table;
  int matrix_rows, per_matrix;
  int groups;

  JQ_INLINE int64_t matrices() const { return table ? 1 : groups; }
  JQ_INLINE int64_t count() const { return matrices() * per_matrix; }

  // The length of a column's codes. A table's runs are each padded with zeros.
  JQ_INLINE int64_t depth() const {
    return table ? int64_t{per_matrix} * kScaleBlock : matrix_rows;
  }

  JQ_INLINE Run at(int index) const {
    if (!table) {
      const int matrix = index / per_matrix, place = index % per_matrix, row = place * kScaleBlock;
      const int rows = clamp(matrix_rows - row, 0, kScaleBlock);
      return {int64_t{matrix} * matrix_rows + row, rows, matrix, place, matrix, place == 0};
    }
    const int32_t* entry = table + int64_t{3} * index;
    const int row = clamp(entry[0], 0, matrix_rows);
    const int rows = clamp(entry[1], 0, clamp(matrix_rows - row, 0, kScaleBlock));
    return {row, rows, 0, index, clamp(entry[2], 0, groups - 1), !index || entry[-1] != entry[2]};
  }
};

// Finds the largest magnitude in each line. A table of maxima may be absent.
struct MeasureLinesParams {
  Matrix x;
  int columns;
  Runs runs;
  float* row_maxima;
  float* column_maxima;  // [groups, columns]
};

// What shares a scale: a whole line, 128 elements of one, or a block of 128 x 128.
enum class Span : uint8_t { kLine, kRun, kBlock };

// One line's part of a 128 x 128 tile: where its scale lies for each kind of span.
struct LinePart {
  int64_t line, run, block;
  bool opens_line, opens_block;
};

// The codes for one of the two products. `scale` is null for a side that is not wanted.
struct Side {
  Rule rule;
  Span span;
  float amax_floor;
  const float* line_maxima;  // for `Span::kLine`
  Matrix codes;
  float* scale;

  // The first part of a span also stores its scale.
  JQ_INLINE Scaler scaler_for(LinePart part, float run_amax, float block_amax) const {
    const float amax = span == Span::kLine  ? line_maxima[part.line]
                       : span == Span::kRun ? run_amax
                                            : block_amax;
    const Scaler scaler = dynamic_scaler(rule, {0.0f, amax}, {amax_floor, INFINITY}, false);
    if (span == Span::kLine && part.opens_line) scale[part.line] = scaler.scale;
    if (span == Span::kRun) scale[part.run] = scaler.scale;
    if (span == Span::kBlock && part.opens_block) scale[part.block] = scaler.scale;
    return scaler;
  }
};

struct BothWaysParams {
  Matrix x;
  int columns;
  Runs runs;
  Side by_rows;     // codes in the shape of `x`
  Side by_columns;  // for each matrix, [columns, runs.depth()]

  JQ_INLINE int tiles_across() const { return ceil_div(columns, kScaleBlock); }

  // Row `i` of the tile that lies `across` tiles into the run.
  JQ_INLINE LinePart row_part(Run run, int across, int i) const {
    const int64_t row = run.first_row + i, down = int64_t{run.matrix} * runs.per_matrix + run.place;
    return {row, row * tiles_across() + across, down * tiles_across() + across, !across, !i};
  }

  JQ_INLINE LinePart column_part(Run run, int across, int i) const {
    const int64_t column = across * kScaleBlock + i;
    return {int64_t{run.group} * columns + column,
            (int64_t{run.matrix} * columns + column) * runs.per_matrix + run.place,
            (int64_t{run.matrix} * tiles_across() + across) * runs.per_matrix + run.place,
            run.opens_group, !i};
  }

  // The start of a column's codes.
  JQ_INLINE uint8_t* column_codes(Run run, int column) const {
    return by_columns.codes.row<uint8_t>(int64_t{run.matrix} * columns + column);
  }
};

}  // namespace jq
