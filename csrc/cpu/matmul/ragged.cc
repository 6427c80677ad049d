// Cuts all the groups into pieces of like cost, which threads take as dense products of their own.
// So threads meet once for all experts, and each reads long runs of one weight.
#include "cpu/matmul/ragged.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/params/slices.h"
#include "cpu/backend.h"
#include "cpu/kernels/kernels.h"
#include "cpu/matmul/product.h"

namespace jq::cpu {
namespace {

constexpr int64_t kMostRows = 384;  // of a piece
constexpr int kPiecesPerThread = 16;

struct Piece {
  int64_t expert, row, rows, column, columns;
};

MatmulParams slice(MatmulParams p, int64_t matrix, const Piece& piece) {
  advance(p.bias.data, piece.expert * p.n * size_of(p.bias.dtype));
  advance(p.b.data, matrix * p.b_matrix_stride);
  advance(p.b_scale.data, matrix * p.b_scale.matrix_stride * sizeof(float));
  advance(p.b_sums.data, matrix * p.b_sums.matrix_stride * sizeof(int32_t));
  skip_channels(p, piece.column);
  advance(p.a.data, piece.row * p.a.stride);
  advance(p.a_scale.data, piece.row * p.a_scale.row_stride * sizeof(float));
  advance(p.a_zero_point.data, piece.row * p.a_zero_point.row_stride * sizeof(int32_t));
  p.out.data = address(p.out, piece.row, piece.column);
  p.m = piece.rows;
  p.n = piece.columns;
  p.stack = {};
  return p;
}

double nanoseconds_for(MatmulParams p, int64_t rows) {
  p.m = rows;
  return rows ? nanoseconds(p) : 0;
}

// Each piece takes about `longest` nanoseconds at most, unless it is one block of channels wide.
std::vector<Piece> cut(const MatmulParams& p, std::span<const int64_t> bounds, double longest) {
  std::vector<Piece> pieces;
  const int64_t unit = std::max(channel_unit(p), kPanelWidth), units = ceil_div(p.n, unit);
  for (int64_t expert = 0; expert + 1 < std::ssize(bounds); ++expert) {
    const int64_t end = bounds[expert + 1], size = end - bounds[expert];
    if (size == 0) continue;
    const int64_t height = ceil_div(size, ceil_div(size, kMostRows));
    const int64_t across = std::clamp<double>(nanoseconds_for(p, height) / longest + 0.5, 1, units);
    const int64_t width = ceil_div(units, across) * unit;
    for (int64_t row = bounds[expert]; row < end; row += height) {
      for (int64_t column = 0; column < p.n; column += width) {
        pieces.push_back(
            {expert, row, std::min(height, end - row), column, std::min(width, p.n - column)});
      }
    }
  }
  return pieces;
}

}  // namespace

void multiply_groups(const MatmulParams& p, const GatedMatmulParams* gated,
                     std::span<const int64_t> bounds, Threading threading) {
  const int64_t experts = std::ssize(bounds) - 1, first_matrix = p.stack.read() * experts;
  double total = 0;
  for (int64_t e = 0; e < experts; ++e) total += nanoseconds_for(p, bounds[e + 1] - bounds[e]);
  const Team team(threading, total * (gated ? 2 : 1));
  const std::vector<Piece> pieces =
      cut(p, bounds, team.size() > 1 ? total / (kPiecesPerThread * team.size()) : total);

  team.run(pieces.size(), [&](int64_t task, int) {
    const Piece& piece = pieces[task];
    const int64_t matrix = first_matrix + piece.expert;
    if (!gated) return multiply_in_task(slice(p, matrix, piece), nullptr);
    const GatedMatmulParams part = {slice(p, matrix, piece), slice(gated->up, matrix, piece),
                                    gated->activation};
    multiply_in_task(part.gate, &part);
  });
}

Status CpuBackend::ragged_matmul(const RaggedMatmulParams& params, std::string_view plan) const {
  JQ_TRY(check_product(plan));
  const MatmulParams& p = params.product;
  std::vector<int64_t> bounds(params.experts + 1);
  for (int e = 0; e < params.experts; ++e) {
    bounds[e + 1] = bounds[e] + std::clamp<int64_t>(params.group_sizes.read(e), 0, p.m - bounds[e]);
  }
  multiply_groups(p, nullptr, bounds, threading_);
  for (int64_t row = bounds.back(); row < p.m; ++row) {
    memset(address(p.out, row), 0, p.n * size_of(p.out.dtype));
  }
  return {};
}

}  // namespace jq::cpu
