// Quantises by rows and by columns. A block reads a tile of 128 x 128 once, and writes both.
#include "core/params/both_ways.h"
#include "cuda/backend.h"
#include "cuda/patch.cuh"
#include "cuda/quantize/encode.cuh"
#include "cuda/quantize/range.cuh"

namespace jq::cuda {
namespace {

constexpr int kPatches = kTile / kChunk;  // along one side of a tile

// Each thread also stands for one line of the tile: first come its rows, and then its columns.
static_assert(kTile == kScaleBlock && kTileThreads == 2 * kTile);

__device__ __forceinline__ bool stands_for_row() { return threadIdx.x < kTile; }
__device__ __forceinline__ int own_line() { return threadIdx.x % kTile; }

template <class T, bool kAligned>
struct Tile {
  Patch patch = patch_of_thread<true>();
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

  __device__ Window<kAligned> window(int i) const {
    return patch_window<kAligned>(patch.row + i, column(), run.rows, columns);
  }

  __device__ bool has_own_line() const {
    return own_line() < (stands_for_row() ? run.rows : columns - across * kTile);
  }

  // The largest magnitude in the thread's own line, as bits: those are in order, with NaN on top.
  __device__ __forceinline__ int32_t measure_own_line() const {
    // The padding spreads the writes of a warp over the banks.
    __shared__ __align__(16) float partial[2][kPatches][kTile + 4];
    Floats of_rows = {}, of_columns = {};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const Floats values = widen(x[i]);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        of_rows[i] = max_or_nan(of_rows[i], fabsf(values[j]));
        of_columns[j] = max_or_nan(of_columns[j], fabsf(values[j]));
      }
    }
    store_whole<uint4>(&partial[0][patch.column / kChunk][patch.row], round_to<float>(of_rows));
    store_whole<uint4>(&partial[1][patch.row / kChunk][patch.column], round_to<float>(of_columns));
    __syncthreads();
    int32_t largest = 0;
#pragma unroll
    for (const auto& part : partial[!stands_for_row()]) {
      largest = max(largest, __float_as_int(part[own_line()]));
    }
    return largest;
  }

  __device__ __forceinline__ Floats down_column(int j) const {
    Floats values;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = widen(x[i])[j];
    return values;
  }
};

template <class T>
__device__ __forceinline__ Codes encode(Rule rule, Scaler scaler, const Floats& values) {
  __builtin_assume(!is_static(rule));
  Codes codes;
  with_encoder<T>({.rule = rule}, scaler, [&](auto encoder) { codes = encoder(values); });
  return codes;
}

template <class T>
inline constexpr int kResidents = sizeof(T) == 2 ? 3 : 2;

template <class T, bool kAligned>
__global__ void __launch_bounds__(kTileThreads, kResidents<T>)
    measure_lines(const MeasureLinesParams p, const bool releases_early) {
  begin_kernel(releases_early);
  const Tile<T, kAligned> tile(p.x, p.columns, p.runs, blockIdx.x);
  const int32_t largest = tile.measure_own_line();
  float* maxima = stands_for_row() ? p.row_maxima : p.column_maxima;
  if (!maxima || !tile.has_own_line()) return;
  maxima += stands_for_row() ? tile.run.first_row
                             : int64_t{tile.run.group} * p.columns + tile.across * kTile;
  atomicMax(reinterpret_cast<int32_t*>(maxima + own_line()), largest);
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kTileThreads, kResidents<T>)
    quantize_both_ways(const __grid_constant__ BothWaysParams p, const bool releases_early) {
  begin_kernel(releases_early);
  // Backwards, because measuring leaves the last tiles in L2.
  Tile<T, kAligned> tile(p.x, p.columns, p.runs, gridDim.x - 1 - blockIdx.x);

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
  scalers[!stands_for_row()][own_line() % kChunk][own_line() / kChunk] =
      side.scale && tile.has_own_line()
          ? side.scaler_for(part, __int_as_float(of_run), __int_as_float(of_block))
          : static_scaler(1.0f, 0);
  __syncthreads();

  if (p.by_rows.scale) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const Scaler scaler = scalers[0][i][tile.patch.row / kChunk];
      tile.window(i).store(p.by_rows.codes.row<uint8_t>(tile.row(i)),
                           encode<T>(p.by_rows.rule, scaler, widen(tile.x[i])));
    }
    keep_packed(tile.x);
  }
  if (!p.by_columns.scale) return;
  const int start = tile.run.place * kTile + tile.patch.row, depth = p.runs.depth();
#pragma unroll
  for (int j = 0; j < kChunk; ++j) {
    const Scaler scaler = scalers[1][j][tile.patch.column / kChunk];
    patch_window<kAligned>(tile.column() + j, start, p.columns, depth)
        .store(p.column_codes(tile.run, tile.column() + j),
               encode<T>(p.by_columns.rule, scaler, tile.down_column(j)));
  }
}

template <class Params>
Grid over_tiles(const Params& p) {
  return {p.runs.count() * ceil_div(p.columns, kTile), kTileThreads};
}

template <class Params>
bool reads_whole_chunks(const Params& p) {
  return p.columns % kChunk == 0 && p.x.rows_aligned(16);
}

bool writes_whole_chunks(const Side& side, int64_t columns) {
  return !side.scale || (columns % kChunk == 0 && side.codes.rows_aligned(kChunk));
}

Status clear(float* maxima, int64_t count, const Queue& queue) {
  return maxima ? check(cudaMemsetAsync(maxima, 0, count * sizeof(float), queue.stream)) : Status{};
}

}  // namespace

template <>
Status CudaBackend::run(const MeasureLinesParams& p) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, releases_early_));
  JQ_TRY(clear(p.row_maxima, p.runs.matrices() * p.runs.matrix_rows, queue));
  JQ_TRY(clear(p.column_maxima, int64_t{p.runs.groups} * p.columns, queue));
  const auto kernel = with_float_type(p.x.dtype, [&]<class T>(T) {
    return reads_whole_chunks(p) ? measure_lines<T, true> : measure_lines<T, false>;
  });
  return launch(kernel, over_tiles(p), queue, p, queue.releases_early);
}

template <>
Status CudaBackend::run(const BothWaysParams& p) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, releases_early_));
  const bool aligned = reads_whole_chunks(p) && writes_whole_chunks(p.by_rows, p.columns) &&
                       writes_whole_chunks(p.by_columns, p.runs.depth());
  const auto kernel = with_float_type(p.x.dtype, [&]<class T>(T) {
    return aligned ? quantize_both_ways<T, true> : quantize_both_ways<T, false>;
  });
  return launch(kernel, over_tiles(p), queue, p, queue.releases_early);
}

}  // namespace jq::cuda
