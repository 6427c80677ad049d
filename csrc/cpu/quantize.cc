#include <vector>

#include "cpu/backend.h"
#include "cpu/formats.h"

namespace jq::cpu {
namespace {

void silu_mul(const QuantizeParams& p, int64_t row, std::vector<float>& values) {
  for (int64_t i = 0; i < p.columns; ++i) {
    const float gate = values[i];
    const float silu = round_to(p.x.dtype, gate / (1.0f + float(std::exp(-double(gate)))));
    values[i] = round_to(p.x.dtype, silu * load_float(p.second, row, i));
  }
}

void add_residual(const QuantizeParams& p, int64_t row, std::vector<float>& values) {
  for (int64_t i = 0; i < p.columns; ++i) {
    values[i] = round_to(p.x.dtype, values[i] + load_float(p.second, row, i));
    store_float(p.sum, row, i, values[i]);
  }
}

void rms_norm(const QuantizeParams& p, std::vector<float>& values) {
  double squares = 0;
  for (const float value : values) squares += value * value;
  const float inverse_rms = 1.0f / std::sqrt(float(squares) / float(p.columns) + p.eps);
  for (int64_t i = 0; i < p.columns; ++i) {
    const float normed = round_to(p.x.dtype, values[i] * inverse_rms);
    values[i] = round_to(p.x.dtype, normed * load_float(p.weight.data, p.weight.dtype, i));
  }
}

void produce_row(const QuantizeParams& p, int64_t row, std::vector<float>& values) {
  for (int64_t i = 0; i < p.columns; ++i) {
    values[i] = p.transposed ? load_float(p.x, i, row) : load_float(p.x, row, i);
  }
  if (p.producer == Producer::kSiluMul) silu_mul(p, row, values);
  if (p.producer == Producer::kAddRmsNorm) add_residual(p, row, values);
  if (p.producer == Producer::kRmsNorm || p.producer == Producer::kAddRmsNorm) rms_norm(p, values);
}

void widen(Range& range, float value) {
  if (value > range.high || std::isnan(value)) range.high = value;
  if (value < range.low) range.low = value;
}

uint8_t encode(Rule rule, Scaler scaler, float value) {
  if (scaler.gives_zeros()) return 0;
  const float scaled = divides(rule) ? value / scaler.scale : value * scaler.multiplier;
  if (is_fp8(rule)) return to_fp8(scaled);
  const double code = double(std::isnan(scaled) ? 0.0f : std::rint(scaled)) + scaler.zero_point;
  return uint8_t(int8_t(std::clamp(code, -128.0, 127.0)));
}

// Quantises the rows that share one row of scales.
class BandQuantizer {
 public:
  explicit BandQuantizer(const QuantizeParams& params)
      : p_(params),
        values_(params.columns),
        ranges_(params.grouping.groups_across),
        scalers_(params.grouping.groups_across) {}

  void run(int64_t begin, int64_t end, int64_t first_group) {
    if (p_.measures()) measure(begin, end);
    for (size_t i = 0; i < scalers_.size(); ++i) {
      scalers_[i] = p_.measures() ? dynamic_scaler(p_.rule, ranges_[i], p_.amax_bounds())
                                  : p_.known_scaler(first_group + i);
      if (!is_static(p_.rule)) p_.store_scaler(first_group + i, scalers_[i]);
    }
    const bool row_in_hand = p_.measures() && end - begin == 1;
    for (int64_t row = begin; row < end; ++row) {
      if (!row_in_hand) produce_row(p_, row, values_);
      uint8_t* codes = p_.codes.row<uint8_t>(row);
      for_each_column([&](int64_t group, int64_t column) {
        codes[column] = encode(p_.rule, scalers_[group], values_[column]);
      });
    }
  }

 private:
  template <class Visit>
  void for_each_column(Visit visit) const {
    const int64_t width = p_.grouping.group_columns;
    for (int64_t group = 0; group < p_.grouping.groups_across; ++group) {
      const int64_t end = std::min(p_.columns, (group + 1) * width);
      for (int64_t column = group * width; column < end; ++column) visit(group, column);
    }
  }

  void measure(int64_t begin, int64_t end) {
    std::ranges::fill(ranges_, empty_range());
    const bool symmetric = !has_zero_point(p_.rule);
    for (int64_t row = begin; row < end; ++row) {
      produce_row(p_, row, values_);
      for_each_column([&](int64_t group, int64_t column) {
        widen(ranges_[group], symmetric ? std::abs(values_[column]) : values_[column]);
      });
    }
  }

  const QuantizeParams& p_;
  std::vector<float> values_;
  std::vector<Range> ranges_;
  std::vector<Scaler> scalers_;
};

}  // namespace

Status CpuBackend::quantize(const QuantizeParams& p) const {
  const Grouping& g = p.grouping;
  BandQuantizer quantizer(p);
  for (int64_t band = 0; band < g.count / g.groups_across; ++band) {
    const int64_t matrix_begin = band / g.groups_down * g.matrix_rows;
    const int64_t begin = matrix_begin + band % g.groups_down * g.group_rows;
    const int64_t end = std::min({begin + g.group_rows, matrix_begin + g.matrix_rows, p.rows});
    quantizer.run(begin, end, band * g.groups_across);
  }
  return {};
}

Status CpuBackend::dequantize(const DequantizeParams& p) const {
  for (int64_t row = 0; row < p.rows; ++row) {
    const int64_t first_group = p.grouping.first_group_of_row(row);
    const uint8_t* codes = p.codes.row<uint8_t>(row);
    for (int64_t column = 0; column < p.columns; ++column) {
      const int64_t group = first_group + p.grouping.group_of_column(column);
      const int64_t zero_point = p.zero_point ? p.zero_point[group] : 0;
      const float value = p.codes.dtype == DType::kFp8 ? from_fp8(codes[column])
                                                       : float(int8_t(codes[column]) - zero_point);
      store_float(p.out, row, column, value * p.scale[group]);
    }
  }
  return {};
}

}  // namespace jq::cpu
