// Kernels that prepare a weight for the product.
#include "core/params/weights.h"
#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/patch.cuh"

namespace jq::cuda {
namespace {

constexpr int kRowsPerBlock = 4;  // a warp sums a row

template <bool kAligned>
__global__ void sum_rows_kernel(const SumRowsParams p, const Release release) {
  begin_kernel(release);
  const int64_t row = int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.y;
  if (row >= p.rows) return;
  const uint8_t* codes = p.codes.row<uint8_t>(row) + p.stack.read() * p.matrix_stride;

  constexpr int kInFlight = 8, kStep = kWarpSize * kChunk;
  int32_t sum = 0;
  for (int column = threadIdx.x * kChunk; column < p.columns; column += kInFlight * kStep) {
    Codes chunks[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      chunks[i] = Window<kAligned>{column + i * kStep, 0, int(p.columns)}.load(codes);
    }
#pragma unroll
    for (const Codes& chunk : chunks) {
      sum = __dp4a(int32_t(chunk.words[0]), 0x01010101,
                   __dp4a(int32_t(chunk.words[1]), 0x01010101, sum));
    }
  }
  sum = __reduce_add_sync(kAllLanes, sum);
  if (threadIdx.x == 0) p.sums[row] = sum;
}

template <bool kAligned>
__global__ void __launch_bounds__(kTileThreads)
    transpose_kernel(const TransposeParams p, const Release release) {
  begin_kernel(release);
  const Patch patch = patch_of_thread<true>();
  const unsigned tiles_across = ceil_div(int(p.columns), kTile);
  const int row = blockIdx.x / tiles_across * kTile + patch.row;
  const int column = blockIdx.x % tiles_across * kTile + patch.column;

  Codes codes[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    codes[i] = patch_window<kAligned>(row + i, column, p.rows, p.columns)
                   .load(p.codes.row<uint8_t>(row + i));
  }
  transpose(codes);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    patch_window<kAligned>(column + i, row, p.columns, p.rows)
        .store(p.out.row<uint8_t>(column + i), codes[i]);
  }
}

bool has_whole_chunks(const Matrix& matrix, int64_t columns) {
  return columns % kChunk == 0 && matrix.rows_aligned(kChunk);
}

}  // namespace

template <>
Status CudaBackend::run(const SumRowsParams& p) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, release_));
  const Grid grid = {ceil_div<int64_t>(p.rows, kRowsPerBlock), dim3(kWarpSize, kRowsPerBlock)};
  const bool aligned = has_whole_chunks(p.codes, p.columns);
  return launch(aligned ? sum_rows_kernel<true> : sum_rows_kernel<false>, grid, queue, p,
                queue.release);
}

template <>
Status CudaBackend::run(const TransposeParams& p) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, release_));
  const Grid grid = {ceil_div<int64_t>(p.rows, kTile) * ceil_div<int64_t>(p.columns, kTile),
                     kTileThreads};
  const bool aligned = has_whole_chunks(p.codes, p.columns) && has_whole_chunks(p.out, p.rows);
  return launch(aligned ? transpose_kernel<true> : transpose_kernel<false>, grid, queue, p,
                queue.release);
}

}  // namespace jq::cuda
