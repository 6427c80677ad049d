#pragma once

#include <algorithm>

#include "cpu/level.h"

namespace jq::cpu {

// Gives one thread the rows that are to be quantised, in the dtype of `x`.
class RowReader {
 public:
  static constexpr int64_t kTransposedRows = 32;  // gathered at a time

  static int64_t buffer_bytes(const QuantizeParams& p) {
    const int64_t rows =
        p.transposed ? std::min(p.rows, kTransposedRows) : p.producer != Producer::kPlain;
    return rows * buffer_stride(p);
  }

  // Whether `get` may be asked for a part of a row.
  static bool splits_rows(const QuantizeParams& p) {
    return !p.transposed && !normalises(p.producer);
  }

  RowReader(const QuantizeParams& params, const float* norm_weight, std::byte* buffer)
      : p_(params), kernels_(kernels()), norm_weight_(norm_weight), buffer_(buffer) {}

  // Valid until the next call. Asking again for the same part costs nothing.
  RowPart get(int64_t row, int64_t begin, int64_t end) {
    const void* values = p_.transposed                     ? gather(row)
                         : p_.producer == Producer::kPlain ? address(p_.x, row)
                                                           : produce(row, begin, end);
    return {values, p_.x.dtype, begin, end, p_.grouping.group_columns};
  }

 private:
  // The extra line keeps gathered rows out of each other's cache sets.
  static int64_t buffer_stride(const QuantizeParams& p) {
    return round_up<int64_t>(p.columns * size_of(p.x.dtype), 128) + 64;
  }

  const void* gather(int64_t row) {
    const int64_t first = row / kTransposedRows * kTransposedRows;
    const int size = size_of(p_.x.dtype);
    if (held_row_ != first) {
      kernels_.transpose(address(p_.x, 0, first), p_.x.stride * size, p_.columns,
                         std::min(kTransposedRows, p_.rows - first), size, buffer_,
                         buffer_stride(p_));
      held_row_ = first;
    }
    return buffer_ + (row - first) * buffer_stride(p_);
  }

  const void* produce(int64_t row, int64_t begin, int64_t end) {
    if (held_row_ == row && held_begin_ == begin) return buffer_;
    held_row_ = row;
    held_begin_ = begin;
    const DType dtype = p_.x.dtype;
    const std::byte* x = address(p_.x, row, begin);
    switch (p_.producer) {
      case Producer::kPlain: return address(p_.x, row);
      case Producer::kSiluMul:
        kernels_.gated(Activation::kSilu, x, address(p_.second, row, begin), dtype, end - begin,
                       buffer_ + begin * size_of(dtype));
        return buffer_;
      case Producer::kAddRmsNorm:
        kernels_.add(x, address(p_.second, row), dtype, p_.columns, address(p_.sum, row));
        x = address(p_.sum, row);
        [[fallthrough]];
      case Producer::kRmsNorm:
        kernels_.rms_norm(x, norm_weight_, p_.eps, dtype, p_.columns, buffer_);
        return buffer_;
    }
    no_kernel_for("producer");
  }

  const QuantizeParams& p_;
  const Kernels& kernels_;
  const float* norm_weight_;
  std::byte* buffer_;
  int64_t held_row_ = -1, held_begin_ = -1;
};

}  // namespace jq::cpu
