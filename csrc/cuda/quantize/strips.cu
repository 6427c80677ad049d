// Quantises a `[K, N]` weight by channel, and reads it only once: a cluster holds a strip of all K
// rows and a few columns in its registers, as a patch of 8 x 8 in each thread.
#include "cuda/cluster.cuh"
#include "cuda/launch.cuh"
#include "cuda/patch.cuh"
#include "cuda/quantize/encode.cuh"
#include "cuda/quantize/kernels.h"

namespace jq::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kMostAcross = 8, kLeastAcross = 2;  // patches; both read and write whole sectors

int blocks_per_strip(const QuantizeParams& p, int across) {
  return ceil_div<int64_t>(p.columns, kThreads / across * kChunk);
}

// Magnitudes are compared as integers, among which a NaN is the largest.
template <class T>
__device__ __forceinline__ uint32_t largest_in_column(const Chunk<T> (&patch)[kChunk], int j) {
  uint32_t largest = 0;
#pragma unroll
  for (const Chunk<T>& row : patch) largest = max(largest, __float_as_uint(widen(row)[j]) << 1);
  return largest >> 1;
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 2 : 1)
    quantize_strip(const __grid_constant__ QuantizeParams p, const unsigned across,
                   const int blocks, const bool releases_early) {
#if __CUDA_ARCH__ >= 900
  __shared__ uint32_t largest[kMostAcross * kChunk];
  __shared__ Scaler scalers[kMostAcross * kChunk];
  const int depth = p.columns, channels = p.rows, width = across * kChunk;
  const int rank = blockIdx.x % blocks, first_column = blockIdx.x / blocks * width;
  const int own = threadIdx.x % across * kChunk, column = first_column + own;
  const int row = (rank * kThreads + threadIdx.x) / across * kChunk;
  if (threadIdx.x < width) largest[threadIdx.x] = 0;
  begin_kernel(releases_early);

  Chunk<T> patch[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    patch[i] = patch_window<true>(row, column, depth, channels).load(p.x.row<T>(row + i));
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kChunk; ++j) {
    uint32_t bits = largest_in_column(patch, j);
    for (int apart = across; apart < kWarpSize; apart *= 2) {
      bits = max(bits, __shfl_xor_sync(kAllLanes, bits, apart));
    }
    if (threadIdx.x % kWarpSize < across) atomicMax(&largest[own + j], bits);
  }
  keep_packed(patch);
  share_with_cluster();

  if (threadIdx.x < width) {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kMaxCluster; ++i) {
      bits = max(bits, in_block(largest[threadIdx.x], min(i, blocks - 1)));
    }
    const int channel = first_column + threadIdx.x;
    scalers[threadIdx.x] = p.scaler_for({0.0f, __uint_as_float(bits)});
    if (rank == 0 && channel < channels) p.store_scaler(channel, scalers[threadIdx.x]);
  }
  __syncthreads();
  arrive_in_cluster();

#pragma unroll
  for (int j = 0; j < kChunk; ++j) {
    Floats values;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = widen(patch[i])[j];
    Codes codes;
    with_encoder<T>(p, scalers[own + j], [&](auto encode) { codes = encode(values); });
    patch_window<true>(column, row, channels, depth).store(p.codes.row<uint8_t>(column + j), codes);
  }
  wait_for_cluster();
#endif
}

}  // namespace

bool strips_serve(const QuantizeParams& p, const Device& device) {
  const bool by_channel = p.grouping.group_rows == 1 && p.grouping.groups_across == 1;
  const bool aligned = p.rows % kChunk == 0 && p.columns % kChunk == 0 && p.x.rows_aligned(16) &&
                       p.codes.rows_aligned(kChunk);
  return device.hopper() && p.transposed && by_channel && aligned && p.rows > 0 && p.columns > 0 &&
         blocks_per_strip(p, kLeastAcross) <= kMaxCluster;
}

Status quantize_strips(const QuantizeParams& p, const Queue& queue) {
  int across = kMostAcross;
  while (blocks_per_strip(p, across) > kMaxCluster) across /= 2;
  const int blocks = blocks_per_strip(p, across);
  const Grid grid = {.blocks = ceil_div<int64_t>(p.rows, across * kChunk) * blocks,
                     .threads = kThreads,
                     .cluster = blocks};
  return with_float_type(p.x.dtype, [&]<class T>(T) {
    return launch(quantize_strip<T>, grid, queue, p, unsigned(across), blocks,
                  queue.releases_early);
  });
}

}  // namespace jq::cuda
