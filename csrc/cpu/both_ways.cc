// Quantises by rows and by columns, a tile of 128 x 128 at a time, while it is in cache.
#include "core/params/both_ways.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "cpu/backend.h"
#include "cpu/level.h"

namespace jq::cpu {
namespace {

constexpr int kTile = kScaleBlock;
constexpr Rule kSymmetric = Rule::kInt8Dynamic;  // all that measuring needs to know

// Widens `amax` by a stretch of one row.
void measure_along(const Matrix& x, int64_t row, int column, int width, float& amax) {
  const RowPart part = {address(x, row, column), x.dtype, 0, width, std::max(width, 2)};
  kernels().measure(part, kSymmetric, {nullptr, &amax});
}

// Widens each of `width` maxima by a run of its column.
void measure_down(const Matrix& x, Run run, int column, int width, float* maxima) {
  for (int i = 0; i < run.rows; ++i) {
    const RowPart part = {address(x, run.first_row + i, column), x.dtype, 0, width, 1};
    kernels().measure(part, kSymmetric, {nullptr, maxima});
  }
}

class Tile {
 public:
  Tile(const BothWaysParams& params, Run run, int across)
      : p_(params),
        run_(run),
        across_(across),
        column_(across * kTile),
        width_(std::min(kTile, params.columns - column_)) {
    const auto spans = [](const Side& side, Span span) { return side.scale && side.span == span; };
    const bool blocks = spans(p_.by_rows, Span::kBlock) || spans(p_.by_columns, Span::kBlock);
    for (int i = 0; spans(p_.by_rows, Span::kRun) && i < run.rows; ++i) {
      measure_along(p_.x, run.first_row + i, column_, width_, row_maxima_[i]);
    }
    if (blocks || spans(p_.by_columns, Span::kRun)) {
      measure_down(p_.x, run, column_, width_, column_maxima_);
    }
    // The bits of magnitudes are in their order, with NaN on top.
    if (blocks) amax_ = std::ranges::max(column_maxima_, {}, std::bit_cast<int32_t, float>);
  }

  void encode_rows() const {
    const Side& side = p_.by_rows;
    for (int i = 0; i < run_.rows; ++i) {
      Scaler scaler = side.scaler_for(p_.row_part(run_, across_, i), row_maxima_[i], amax_);
      kernels().encode(row(i, kTile), side.rule,
                       {&scaler.scale, &scaler.multiplier, &scaler.zero_point},
                       side.codes.row<int8_t>(run_.first_row + i) + column_);
    }
  }

  void encode_columns() const {
    const Side& side = p_.by_columns;
    float scales[kTile], multipliers[kTile];
    int32_t zero_points[kTile] = {};
    for (int j = 0; j < width_; ++j) {
      const Scaler scaler =
          side.scaler_for(p_.column_part(run_, across_, j), column_maxima_[j], amax_);
      scales[j] = scaler.scale;
      multipliers[j] = scaler.multiplier;
    }
    int8_t codes[kTile][kTile];
    for (int i = 0; i < run_.rows; ++i) {
      kernels().encode(row(i, 1), side.rule, {scales, multipliers, zero_points}, codes[i]);
    }
    const int64_t start = int64_t{run_.place} * kTile;
    const int depth = int(std::min<int64_t>(kTile, p_.runs.depth() - start));
    for (int i = run_.rows; i < depth; ++i) memset(codes[i], 0, width_);
    kernels().transpose(reinterpret_cast<const std::byte*>(codes), kTile, depth, width_, 1,
                        reinterpret_cast<std::byte*>(p_.column_codes(run_, column_) + start),
                        side.codes.stride);
  }

 private:
  RowPart row(int i, int group_columns) const {
    return {address(p_.x, run_.first_row + i, column_), p_.x.dtype, 0, width_, group_columns};
  }

  const BothWaysParams& p_;
  const Run run_;
  const int across_, column_, width_;
  float row_maxima_[kTile] = {}, column_maxima_[kTile] = {}, amax_ = 0;
};

}  // namespace

template <>
Status CpuBackend::run(const MeasureLinesParams& p) const {
  JQ_TRY(check_level());
  const int64_t runs = p.runs.count();
  const Team team(threading_, 0.1 * runs * kTile * p.columns);
  if (p.row_maxima) {
    team.run(runs, [&](int64_t index, int) {
      const Run run = p.runs.at(int(index));
      for (int64_t row = run.first_row; row < run.first_row + run.rows; ++row) {
        measure_along(p.x, row, 0, p.columns, p.row_maxima[row] = 0);
      }
    });
  }
  if (!p.column_maxima) return {};
  // A task has a strip of columns to itself, from top to bottom.
  const int strip = round_up(ceil_div(p.columns, team.size()), kTile);
  std::fill_n(p.column_maxima, int64_t{p.runs.groups} * p.columns, 0.0f);
  team.run(ceil_div(p.columns, strip), [&](int64_t task, int) {
    const int column = int(task) * strip, width = std::min(strip, p.columns - column);
    for (int index = 0; index < runs; ++index) {
      const Run run = p.runs.at(index);
      measure_down(p.x, run, column, width,
                   p.column_maxima + int64_t{run.group} * p.columns + column);
    }
  });
  return {};
}

template <>
Status CpuBackend::run(const BothWaysParams& p) const {
  JQ_TRY(check_level());
  const int64_t tiles = p.runs.count() * p.tiles_across();
  Team(threading_, 0.6 * tiles * kTile * kTile).run(tiles, [&](int64_t index, int) {
    const Tile tile(p, p.runs.at(int(index / p.tiles_across())), int(index % p.tiles_across()));
    if (p.by_rows.scale) tile.encode_rows();
    if (p.by_columns.scale) tile.encode_columns();
  });
  return {};
}

}  // namespace jq::cpu
