// The tile kernels, for groups that run down the columns of `x`. Here "row" and "column" are those
// of `x`, so a transposed weight's output channels are columns.
#include <algorithm>

#include "cuda/patch.cuh"
#include "cuda/quantize/encode.cuh"
#include "cuda/quantize/kernels.h"
#include "cuda/quantize/range.cuh"

namespace jq::cuda {
namespace {

static_assert(kTile == kScaleBlock);

struct TileLayout {
  int matrix_rows, columns;
  int tiles_down, tiles_across;  // in one matrix
  bool per_column;
};

bool has_block_groups(const QuantizeParams& p) {
  const Grouping& g = p.grouping;
  return g.group_rows == std::min<int64_t>(kTile, g.matrix_rows) &&
         g.group_columns == std::min<int64_t>(kTile, p.columns) &&
         (p.transposed || g.group_rows > 1);
}

bool has_column_groups(const QuantizeParams& p) {
  const Grouping& g = p.grouping;
  return g.group_columns == 1 && g.groups_down == 1 && g.group_rows > 1;
}

template <class T, bool kTransposes, bool kAligned>
struct Tile {
  Patch patch;
  int matrix, down, across;
  int row, column;  // of the patch, in the whole array
  int end_row, end_column;
  Chunk<T> x[kChunk];

  __device__ Tile(const TileLayout& layout, unsigned index)
      : patch(patch_of_thread<kTransposes>()) {
    across = index % layout.tiles_across;
    down = index / layout.tiles_across % layout.tiles_down;
    matrix = index / layout.tiles_across / layout.tiles_down;
    row = matrix * layout.matrix_rows + down * kTile + patch.row;
    column = across * kTile + patch.column;
    end_row = (matrix + 1) * layout.matrix_rows;
    end_column = layout.columns;
  }

  __device__ Window<kAligned> window(int i) const {
    return patch_window<kAligned>(row + i, column, end_row, end_column);
  }

  __device__ void load(const Matrix& source) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) x[i] = window(i).load(source.row<T>(row + i));
  }

  // `scaler_of(j)` serves the patch's column `j`.
  template <class ScalerOf>
  __device__ __forceinline__ void encode_into(const QuantizeParams& p, ScalerOf scaler_of) const {
    Codes codes[kChunk];
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      with_encoder<T>(p, scaler_of(j), [&](auto encode) { codes[j] = encode(down_column(x, j)); });
    }
    if (!kTransposes) transpose(codes);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (kTransposes) {
        patch_window<kAligned>(column + i, down * kTile + patch.row, end_column, p.columns)
            .store(p.codes.row<uint8_t>(int64_t{matrix} * end_column + column + i), codes[i]);
      } else {
        window(i).store(p.codes.row<uint8_t>(row + i), codes[i]);
      }
    }
  }
};

template <class T, bool kTransposes, bool kAligned>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 2 ? 3 : 2)
    encode_tiles(const QuantizeParams p, const TileLayout layout, const Release release) {
  // Backwards, because a measuring pass leaves the last tiles in L2.
  Tile<T, kTransposes, kAligned> tile(layout, gridDim.x - 1 - blockIdx.x);
  begin_kernel(release);
  tile.load(p.x);

  __shared__ Scaler scalers[kChunk][kTile / kChunk];  // column in the patch, patch
  if (layout.per_column) {
    const int column = tile.across * kTile + threadIdx.x;
    if (threadIdx.x < kTile && column < layout.columns) {
      scalers[threadIdx.x % kChunk][threadIdx.x / kChunk] =
          p.load_scaler(int64_t{tile.matrix} * layout.columns + column);
    }
  } else {
    const bool symmetric = !has_zero_point(p.rule);
    Range range = measure(tile.x, [&](int i) { return tile.window(i); }, symmetric);
    range = reduce(range, Scope::block(), symmetric);
    if (threadIdx.x == 0) {
      scalers[0][0] = p.scaler_for(range);
      const int64_t transposed_tile =
          (int64_t{tile.matrix} * layout.tiles_across + tile.across) * layout.tiles_down +
          tile.down;
      p.store_scaler(kTransposes ? transposed_tile : gridDim.x - 1 - blockIdx.x, scalers[0][0]);
    }
  }
  __syncthreads();
  tile.encode_into(p, [&](int j) {
    return layout.per_column ? scalers[j][tile.patch.column / kChunk] : scalers[0][0];
  });
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 2 ? 4 : 2)
    measure_columns(const QuantizeParams p, const TileLayout layout, const Release release) {
  Tile<T, false, kAligned> tile(layout, blockIdx.x);
  begin_kernel(release);
  tile.load(p.x);

  __shared__ Range ranges[kTile / kChunk][kChunk][kTile / kChunk];  // patch row, column, patch
  const bool symmetric = !has_zero_point(p.rule);
#pragma unroll
  for (int j = 0; j < kChunk; ++j) {
    const Floats values = down_column(tile.x, j);
    Range range = empty_range();
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (tile.row + i < tile.end_row) include(range, values[i], symmetric);
    }
    ranges[tile.patch.row / kChunk][j][tile.patch.column / kChunk] = range;
  }
  __syncthreads();

  const int column = tile.across * kTile + threadIdx.x;
  if (threadIdx.x >= kTile || column >= layout.columns) return;
  Range range = empty_range();
#pragma unroll
  for (const auto& of_patch_row : ranges) {
    const Range part = of_patch_row[threadIdx.x % kChunk][threadIdx.x / kChunk];
    range = {fminf(range.low, part.low), max_or_nan(range.high, part.high)};
  }
  merge_into_memory(p, int64_t{tile.matrix} * layout.columns + column, range);
}

template <class T, bool kAligned>
auto kernel_for(Pass pass, bool transposed) {
  if (pass == Pass::kMeasure) return measure_columns<T, kAligned>;
  return transposed ? encode_tiles<T, true, kAligned> : encode_tiles<T, false, kAligned>;
}

}  // namespace

bool tiles_fit_one_pass(const QuantizeParams& p) { return p.measures() && has_block_groups(p); }

bool tiles_serve(const QuantizeParams& p) {
  // A plain array that is one group is better off in the row kernel, whatever its shape.
  const bool several_groups = p.grouping.count > 1 && p.producer == Producer::kPlain;
  return p.transposed || (several_groups && (tiles_fit_one_pass(p) || has_column_groups(p)));
}

Status quantize_tiles(const QuantizeParams& p, Pass pass, const Queue& queue) {
  const int matrix_rows = p.transposed ? p.columns : p.grouping.matrix_rows;
  const int columns = p.transposed ? p.grouping.matrix_rows : p.columns;
  const TileLayout layout = {matrix_rows, columns, ceil_div(matrix_rows, kTile),
                             ceil_div(columns, kTile), pass != Pass::kWhole};
  const bool aligned = columns % kChunk == 0 && p.columns % kChunk == 0 && p.x.rows_aligned(16) &&
                       p.codes.rows_aligned(kChunk);
  const auto kernel = with_float_type(p.x.dtype, [&]<class T>(T) {
    return aligned ? kernel_for<T, true>(pass, p.transposed)
                   : kernel_for<T, false>(pass, p.transposed);
  });
  const int64_t tiles = p.rows / p.grouping.matrix_rows * layout.tiles_down * layout.tiles_across;
  return launch(kernel, {tiles, kTileThreads}, queue, p, layout, queue.release);
}

}  // namespace jq::cuda
