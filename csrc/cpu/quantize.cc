// Shares a quantisation among threads. A band is the rows that have one row of scales in common.
#include <algorithm>
#include <vector>

#include "core/params/slices.h"
#include "cpu/backend.h"
#include "cpu/row_reader.h"
#include "cpu/scratch.h"

namespace jq::cpu {
namespace {

constexpr int64_t kTaskSize = 1 << 15;  // elements

struct Piece {
  int64_t first_row, end_row, begin, end;
};

// What one thread works with.
struct alignas(64) Member {
  RowReader reader;
  Ranges ranges;
  Scalers scalers;
};

double nanoseconds(const QuantizeParams& p) {
  const double each = p.producer != Producer::kPlain || p.transposed ? 0.7
                      : is_fp8(p.rule)                               ? 0.3
                                                                     : 0.2;
  return each * p.rows * p.columns + 10.0 * p.grouping.count;
}

class Quantizer {
 public:
  Quantizer(const QuantizeParams& params, Threading threading)
      : p_(params),
        kernels_(kernels()),
        team_(threading, nanoseconds(params)),
        groups_(params.grouping.groups_across),
        norm_weight_(normalises(params.producer) ? params.columns * sizeof(float) : 0),
        rows_(RowReader::buffer_bytes(params), team_.size()),
        tables_(groups_ * sizeof(float), kTables * team_.size()) {
    if (normalises(p_.producer)) {
      kernels_.to_float32(p_.weight.data, p_.weight.dtype, p_.columns, norm_weight_.part<float>());
    }
    members_.reserve(team_.size());
    for (int i = 0; i < team_.size(); ++i) {
      const auto table = [&](int which) { return tables_.part<float>(kTables * i + which); };
      members_.push_back({RowReader(p_, norm_weight_.part<float>(), rows_.part(i)),
                          {table(0), table(1)},
                          {table(2), table(3), tables_.part<int32_t>(kTables * i + 4)}});
    }
  }

  void run() {
    const int64_t bands = p_.grouping.count / groups_;
    const int64_t band_size = p_.grouping.group_rows * p_.columns;
    if (team_.size() > 1 && bands < 2 * team_.size() && band_size >= 8 * kTaskSize) {
      for (int64_t band = 0; band < bands; ++band) share_band(band);
      return;
    }
    int64_t per_task =
        std::min(ceil_div(kTaskSize, band_size + 16), ceil_div<int64_t>(bands, team_.size()));
    if (p_.transposed && p_.grouping.group_rows == 1) {
      per_task = round_up(per_task, RowReader::kTransposedRows);
    }
    team_.run(ceil_div(bands, per_task), [&](int64_t task, int member) {
      for (int64_t band = task * per_task; band < std::min(bands, (task + 1) * per_task); ++band) {
        do_band(band, members_[member]);
      }
    });
  }

 private:
  static constexpr int kTables = 5;  // those of `Ranges` and `Scalers`

  Piece whole(int64_t band) const {
    const Grouping& g = p_.grouping;
    if (g.group_rows == 1) return {band, std::min(band + 1, p_.rows), 0, p_.columns};
    const int64_t matrix_begin = band / g.groups_down * g.matrix_rows;
    const int64_t begin = matrix_begin + band % g.groups_down * g.group_rows;
    const int64_t end = std::min({begin + g.group_rows, matrix_begin + g.matrix_rows, p_.rows});
    return {begin, end, 0, p_.columns};
  }

  void do_band(int64_t band, Member& member) {
    const Piece piece = whole(band);
    if (p_.measures()) {
      clear(member.ranges);
      measure(piece, member);
    }
    make_scalers(band, member);
    encode(piece, member, member.scalers);
  }

  // For a band that is too much of the whole to leave to one thread.
  void share_band(int64_t band) {
    const Piece all = whole(band);
    const int64_t width = RowReader::splits_rows(p_) ? std::min(p_.columns, kTaskSize) : p_.columns;
    const int64_t height = p_.transposed ? RowReader::kTransposedRows : ceil_div(kTaskSize, width);
    const int64_t across = ceil_div(p_.columns, width);
    const int64_t tasks = ceil_div(all.end_row - all.first_row, height) * across;
    const auto piece = [&](int64_t task) -> Piece {
      const int64_t row = all.first_row + task / across * height, begin = task % across * width;
      return {row, std::min(row + height, all.end_row), begin, std::min(begin + width, p_.columns)};
    };

    if (p_.measures()) {
      for (const Member& member : members_) clear(member.ranges);
      team_.run(tasks, [&](int64_t task, int member) { measure(piece(task), members_[member]); });
    }
    team_.run(1, [&](int64_t, int) {  // as a task, so that subnormals are not flushed
      if (p_.measures()) merge_ranges();
      make_scalers(band, members_[0]);
    });
    team_.run(tasks, [&](int64_t task, int member) {
      encode(piece(task), members_[member], members_[0].scalers);
    });
  }

  void clear(Ranges ranges) const {
    std::fill_n(ranges.low, groups_, empty_range().low);
    std::fill_n(ranges.high, groups_, empty_range().high);
  }

  void merge_ranges() {
    const Ranges merged = members_[0].ranges;
    for (const Member& member : members_) {
      for (int64_t i = 0; i < groups_; ++i) {
        const float low = member.ranges.low[i], high = member.ranges.high[i];
        if (low < merged.low[i]) merged.low[i] = low;
        if (high > merged.high[i] || std::isnan(high)) merged.high[i] = high;
      }
    }
  }

  void measure(Piece piece, Member& member) const {
    for (int64_t row = piece.first_row; row < piece.end_row; ++row) {
      kernels_.measure(member.reader.get(row, piece.begin, piece.end), p_.rule, member.ranges);
    }
  }

  void make_scalers(int64_t band, Member& member) const {
    for (int64_t i = 0; i < groups_; ++i) {
      const int64_t group = band * groups_ + i;
      const Scaler scaler = p_.measures()
                                ? p_.scaler_for({member.ranges.low[i], member.ranges.high[i]})
                                : p_.load_scaler(group);
      if (!is_static(p_.rule)) p_.store_scaler(group, scaler);
      member.scalers.scale[i] = scaler.scale;
      member.scalers.multiplier[i] = scaler.multiplier;
      member.scalers.zero_point[i] = scaler.zero_point;
    }
  }

  void encode(Piece piece, Member& member, Scalers scalers) const {
    for (int64_t row = piece.first_row; row < piece.end_row; ++row) {
      kernels_.encode(member.reader.get(row, piece.begin, piece.end), p_.rule, scalers,
                      p_.codes.row<int8_t>(row));
    }
  }

  const QuantizeParams& p_;
  const Kernels& kernels_;
  const Team team_;
  const int64_t groups_;  // in a band
  const Scratch norm_weight_, rows_, tables_;
  std::vector<Member> members_;
};

}  // namespace

template <>
Status CpuBackend::run(const QuantizeParams& params) const {
  JQ_TRY(check_level());
  // `RowReader` transposes one matrix at a time.
  QuantizeParams p = params;
  const int64_t matrices = p.transposed && p.rows ? p.rows / p.grouping.matrix_rows : 1;
  p.rows /= matrices;
  p.grouping.count /= matrices;
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    Quantizer(p, threading_).run();
    advance(p.x.data, p.columns * p.x.stride * size_of(p.x.dtype));
    advance(p.codes.data, p.rows * p.codes.stride);
    p.scale += p.grouping.count;
  }
  return {};
}

}  // namespace jq::cpu
