// Transposes and row sums.
#pragma once

#include "cpu/kernels/formats.h"

namespace jq::cpu {
namespace {

// Transposes the squares, 16 bytes wide, that lie side by side in one vector.
template <int kSize>
void transpose_squares(const std::byte* in, int64_t in_stride, std::byte* out, int64_t out_stride) {
  constexpr int kSide = 16 / kSize, kRounds = std::countr_zero(unsigned{kSide});
  Bytes rows[kSide], next[kSide];
  JQ_UNROLL for (int i = 0; i < kSide; ++i) rows[i] = read<Bytes>(in + i * in_stride);
  JQ_UNROLL for (int round = 0; round < kRounds; ++round) {
    JQ_UNROLL for (int i = 0; i < kSide / 2; ++i) {
      interleave<kSize>(rows[i], rows[i + kSide / 2], next[2 * i], next[2 * i + 1]);
    }
    JQ_UNROLL for (int i = 0; i < kSide; ++i) rows[i] = next[i];
  }
  JQ_UNROLL for (int i = 0; i < kSide; ++i) {
    scatter_lanes(rows[i], out + i * out_stride, kSide * out_stride);
  }
}

// Goes down the rows one cache line wide, so that each line is used up while it is in hand.
template <int kSize>
JQ_KERNEL void transpose_matrix(const std::byte* in, int64_t in_stride, int64_t rows,
                                int64_t columns, std::byte* out, int64_t out_stride) {
  constexpr int kSide = 16 / kSize, kLine = 64 / kSize, kPrefetched = 256;
  const auto from = [=](int64_t row, int64_t column) {
    return in + row * in_stride + column * kSize;
  };
  const auto to = [=](int64_t row, int64_t column) {
    return out + column * out_stride + row * kSize;
  };
  const int64_t whole_rows = rows / kSide * kSide, whole_columns = columns / kLine * kLine;
  for (int64_t line = 0; line < whole_columns; line += kLine) {
    for (int64_t row = 0; row < whole_rows; row += kSide) {
      JQ_UNROLL for (int i = 0; i < kSide; ++i) prefetch(from(row + i, line), kPrefetched);
      JQ_UNROLL for (int i = 0; i < kLine; i += sizeof(Bytes) / kSize) {
        transpose_squares<kSize>(from(row, line + i), in_stride, to(row, line + i), out_stride);
      }
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      memcpy(to(row, column), from(row, column), kSize);
    }
  }
}

void transpose(const std::byte* in, int64_t in_stride, int64_t rows, int64_t columns,
               int element_size, std::byte* out, int64_t out_stride) {
  const auto loop = element_size == 1   ? transpose_matrix<1>
                    : element_size == 2 ? transpose_matrix<2>
                                        : transpose_matrix<4>;
  loop(in, in_stride, rows, columns, out, out_stride);
}

// Sums wrap around, as they do on a GPU. Each stream has a stretch of the rows.
JQ_KERNEL void sum_rows(const int8_t* codes, int64_t stride, int64_t rows, int64_t columns,
                        int32_t* sums) {
  constexpr int kLine = 64;
  const int64_t stretch = ceil_div<int64_t>(rows, kStreams), whole = columns / kLine * kLine;
  for (int64_t first = 0; first < stretch; ++first) {
    const auto row = [=](int stream) { return std::min(first + stream * stretch, rows - 1); };
    Uints partial[kStreams] = {};
    for (int64_t i = 0; i < whole; i += kLine) {
      JQ_UNROLL for (int stream = 0; stream < kStreams; ++stream) {
        const int8_t* line = codes + row(stream) * stride + i;
        prefetch<Cache::kFirst>(line, kStreamLead);
        JQ_UNROLL for (int part = 0; part < kLine; part += sizeof(Bytes)) {
          partial[stream] += Uints(sum_bytes(read<Bytes>(line + part)));
        }
      }
    }
    JQ_UNROLL for (int stream = 0; stream < kStreams; ++stream) {
      uint32_t total = 0;
      for (int lane = 0; lane < kLanes; ++lane) total += partial[stream][lane];
      for (int64_t i = whole; i < columns; ++i) total += codes[row(stream) * stride + i];
      sums[row(stream)] = int32_t(total);
    }
  }
}

}  // namespace
}  // namespace jq::cpu
