// Quantises by rows and by columns. A block reads a tile of 128 x 128 once, and writes both.
#include <algorithm>

#include "core/params/both_ways.h"
#include "cuda/backend.h"
#include "cuda/quantize/lines.cuh"
#include "cuda/quantize/staged_lines.cuh"

namespace jq::cuda {
namespace {

constexpr int kPatches = kTile / kChunk;  // along one side of a tile

// Each thread also stands for one line of the tile: first come its rows, and then its columns.
static_assert(kTile == kScaleBlock && kTileThreads == 2 * kTile);

__device__ __forceinline__ bool stands_for_row() { return threadIdx.x < kTile; }
__device__ __forceinline__ int own_line() { return threadIdx.x % kTile; }

template <class T, bool kAligned>
struct Tile {
  Patch patch = patch_of_thread<false>();
  Run run;
  int across, columns;
  Chunk<T> x[kChunk];  // zeros past the run's rows and the matrix's columns

  __device__ Tile(const Matrix& source, int columns, const Runs& runs, unsigned index)
      : columns(columns) {
    const unsigned tiles_across = ceil_div(columns, kTile);
    run = runs.at(index / tiles_across);
    across = index % tiles_across;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) x[i] = window(i).load(source.row<T>(row(i)));
  }

  __device__ int64_t row(int i) const { return run.first_row + patch.row + i; }
  __device__ int column() const { return across * kTile + patch.column; }
  __device__ int width() const { return min(kTile, columns - across * kTile); }

  __device__ Window<kAligned> window(int i) const {
    return patch_window<kAligned>(patch.row + i, column(), run.rows, columns);
  }

  __device__ bool has_own_line() const {
    return own_line() < (stands_for_row() ? run.rows : width());
  }

  // The largest magnitude in the thread's own line, as bits: those are in order, with NaN on top.
  __device__ __forceinline__ int32_t measure_own_line() const {
    // The padding spreads the writes of a warp over the banks.
    __shared__ Chunk<T> partial[2][kPatches][kPatches + 1];
    partial[0][patch.column / kChunk][patch.row / kChunk] = row_maxima(x);
    partial[1][patch.row / kChunk][patch.column / kChunk] = column_maxima(x);
    __syncthreads();
    return __float_as_int(largest_of(partial[!stands_for_row()], own_line()));
  }
};

template <class T>
inline constexpr int kResidents = sizeof(T) == 2 ? 3 : 2;

__global__ void clear_maxima(const MeasureLinesParams p, const int64_t rows,
                             const int64_t columns) {
  begin_kernel(Release::kAfterWait);
  const int64_t i = int64_t{blockIdx.x} * kTileThreads + threadIdx.x;
  if (i < rows) p.row_maxima[i] = 0;
  if (i < columns) p.column_maxima[i] = 0;
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kTileThreads, kResidents<T>)
    measure_lines(const MeasureLinesParams p, const Release release) {
  const Tile<T, kAligned> tile(p.x, p.columns, p.runs, blockIdx.x);
  const int32_t largest = tile.measure_own_line();
  begin_kernel(release);  // the previous kernel only clears the maxima
  float* maxima = stands_for_row() ? p.row_maxima : p.column_maxima;
  if (!maxima || !tile.has_own_line()) return;
  maxima += stands_for_row() ? tile.run.first_row
                             : int64_t{tile.run.group} * p.columns + tile.across * kTile;
  atomicMax(reinterpret_cast<int32_t*>(maxima + own_line()), largest);
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kTileThreads, kResidents<T>)
    quantize_both_ways(const __grid_constant__ BothWaysParams p, const Release release) {
  begin_kernel(release);
  // Backwards, because measuring leaves the last tiles in L2.
  Tile<T, kAligned> tile(p.x, p.columns, p.runs, gridDim.x - 1 - blockIdx.x);
  const Patch patch = tile.patch;

  int32_t of_run = 0, of_block = 0;
  if (p.by_rows.span != Span::kLine || p.by_columns.span != Span::kLine) {
    of_run = tile.measure_own_line();
    keep_packed(tile.x);
  }
  if (p.by_rows.span == Span::kBlock || p.by_columns.span == Span::kBlock) {
    of_block = reduce<Max, HighEnd>(of_run, Scope::block());
  }

  __shared__ Scaler scalers[2][kChunk][kPatches];  // side, line in the patch, patch
  const Side& side = stands_for_row() ? p.by_rows : p.by_columns;
  const LinePart part = stands_for_row() ? p.row_part(tile.run, tile.across, own_line())
                                         : p.column_part(tile.run, tile.across, own_line());
  const Scaler own = side.scale && tile.has_own_line()
                         ? side.scaler_for(part, __int_as_float(of_run), __int_as_float(of_block))
                         : static_scaler(1.0f, 0);
  scalers[!stands_for_row()][own_line() % kChunk][own_line() / kChunk] = own;
  const bool moderate = share_scalers(own);

  if (p.by_rows.scale) {
    encode_lines<T>(
        p.by_rows.rule, moderate, [&](int i) { return scalers[0][i][patch.row / kChunk]; },
        [&](int i) { return widen(tile.x[i]); },
        [&](int i, const Codes& codes) {
          tile.window(i).store(p.by_rows.codes.row<uint8_t>(tile.row(i)), codes);
        });
    keep_packed(tile.x);
  }
  if (!p.by_columns.scale) return;
  // A warp lies along the rows, which keeps its loads wide but scatters its columns' codes.
  __shared__ StagedLines staged;
  encode_lines<T>(
      p.by_columns.rule, moderate, [&](int j) { return scalers[1][j][patch.column / kChunk]; },
      [&](int j) { return down_column(tile.x, j); },
      [&](int j, const Codes& codes) { staged.put(patch.column, j, patch.row, codes); });
  __syncthreads();
  const int start = tile.run.place * kTile;
  staged.drain<kAligned>(tile.width(), min(kTile, int(p.runs.depth()) - start), [&](int line) {
    return p.column_codes(tile.run, tile.across * kTile + line) + start;
  });
}

template <class Params>
Grid over_tiles(const Params& p) {
  return {p.runs.count() * ceil_div(p.columns, kTile), kTileThreads};
}

template <class Params>
bool reads_whole_chunks(const Params& p) {
  return p.columns % kChunk == 0 && p.x.rows_aligned(16);
}

bool writes_whole(int unit, const Side& side, int64_t columns) {
  return !side.scale || (columns % unit == 0 && side.codes.rows_aligned(unit));
}

}  // namespace

template <>
Status CudaBackend::run(const MeasureLinesParams& p) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, release_));
  const int64_t rows = p.row_maxima ? p.runs.matrices() * p.runs.matrix_rows : 0;
  const int64_t columns = p.column_maxima ? int64_t{p.runs.groups} * p.columns : 0;
  if (rows + columns == 0) return {};
  const Grid over_lines = {ceil_div<int64_t>(std::max(rows, columns), kTileThreads), kTileThreads};
  JQ_TRY(launch(clear_maxima, over_lines, queue.before_our_kernel(), p, rows, columns));
  const auto kernel = with_float_type(p.x.dtype, [&]<class T>(T) {
    return reads_whole_chunks(p) ? measure_lines<T, true> : measure_lines<T, false>;
  });
  return launch(kernel, over_tiles(p), queue, p, queue.release);
}

template <>
Status CudaBackend::run(const BothWaysParams& p) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, release_));
  const bool aligned = reads_whole_chunks(p) && writes_whole(kChunk, p.by_rows, p.columns) &&
                       writes_whole(StagedLines::kVector, p.by_columns, p.runs.depth());
  const auto kernel = with_float_type(p.x.dtype, [&]<class T>(T) {
    return aligned ? quantize_both_ways<T, true> : quantize_both_ways<T, false>;
  });
  return launch(kernel, over_tiles(p), queue, p, queue.release);
}

}  // namespace jq::cuda
