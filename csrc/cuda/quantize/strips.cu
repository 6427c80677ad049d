// Quantises `[K, N]` weights by channel, and reads them only once: a cluster holds a strip of all K
// rows and a few columns in its registers, as a patch of 8 x 8 in each thread.
#include <optional>
#include <utility>

#include "cuda/cluster.cuh"
#include "cuda/launch.cuh"
#include "cuda/patch.cuh"
#include "cuda/quantize/kernels.h"
#include "cuda/quantize/lines.cuh"

namespace jq::cuda {
namespace {

constexpr int kFewThreads = 256, kManyThreads = 512;
constexpr int kMostAcross = 4;  // patches

struct StripLayout {
  unsigned threads, across, blocks;  // patches across a strip, and blocks down it
  unsigned per_matrix;
};

// Small blocks overlap each other's loads best, and narrow strips load worst. So those are given
// up in that order, until a cluster holds K. Two patches still read and write whole sectors.
std::optional<StripLayout> lay_out_strips(const QuantizeParams& p) {
  for (const auto [threads, across] : {std::pair<unsigned, unsigned>{kFewThreads, kMostAcross},
                                       {kManyThreads, kMostAcross},
                                       {kManyThreads, 2}}) {
    const unsigned blocks = ceil_div<int64_t>(p.columns, threads / across * kChunk);
    const unsigned per_matrix = ceil_div<int64_t>(p.grouping.matrix_rows, across * kChunk);
    if (blocks <= kMaxCluster) return StripLayout{threads, across, blocks, per_matrix};
  }
  return std::nullopt;
}

// A strip is narrower than a cache line. L2 fetches all of the line, for the strips beside it.
template <class T>
__device__ __forceinline__ Chunk<T> load_with_line(const T* source) {
  Chunk<T> chunk;
#pragma unroll
  for (int i = 0; i < Chunk<T>::kWords; i += 4) {
    uint32_t* words = chunk.words + i;
    asm volatile("ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(reinterpret_cast<const uint32_t*>(source) + i)
                 : "memory");
  }
  return chunk;
}

template <class T, int kThreads>
__global__ void __launch_bounds__(kThreads, 2048 / sizeof(T) / kThreads)
    quantize_strip(const __grid_constant__ QuantizeParams p, const StripLayout layout,
                   const Release release) {
#if __CUDA_ARCH__ >= 900
  __shared__ Chunk<T> of_warps[kThreads / kWarpSize][kMostAcross];
  __shared__ uint32_t of_block[kMostAcross * kChunk];
  __shared__ Scaler scalers[kMostAcross * kChunk];
  const int depth = p.columns, channels = p.grouping.matrix_rows, width = layout.across * kChunk;
  const unsigned strip = blockIdx.x / layout.blocks, rank = blockIdx.x % layout.blocks;
  const int64_t matrix = strip / layout.per_matrix;
  const int first_column = strip % layout.per_matrix * width;
  const int own = threadIdx.x % layout.across * kChunk;
  const int row = (rank * kThreads + threadIdx.x) / layout.across * kChunk;
  const bool has_patch = row < depth && first_column + own < channels;
  begin_kernel(release);

  Chunk<T> patch[kChunk] = {};
  const T* source = p.x.row<T>(matrix * depth + row) + first_column + own;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (has_patch) patch[i] = load_with_line(source + i * p.x.stride);
  }
  Chunk<T> maxima = column_maxima(patch);
  for (int apart = layout.across; apart < kWarpSize; apart *= 2) {
#pragma unroll
    for (uint32_t& word : maxima.words) {
      word = larger_magnitudes<T>(word, __shfl_xor_sync(kAllLanes, word, apart));
    }
  }
  if (threadIdx.x % kWarpSize < layout.across) {
    of_warps[threadIdx.x / kWarpSize][own / kChunk] = maxima;
  }
  keep_packed(patch);
  __syncthreads();
  if (threadIdx.x < width) {
    of_block[threadIdx.x] = __float_as_uint(largest_of(of_warps, threadIdx.x));
  }
  share_with_cluster();

  const int64_t first_channel = matrix * channels + first_column;
  Scaler scaler = static_scaler(1.0f, 0);
  if (threadIdx.x < min(width, channels - first_column)) {
    uint32_t bits = 0;
#pragma unroll
    for (unsigned i = 0; i < kMaxCluster; ++i) {
      bits = max(bits, in_block(of_block[threadIdx.x], min(i, layout.blocks - 1)));
    }
    scalers[threadIdx.x] = scaler = p.scaler_for({0.0f, __uint_as_float(bits)});
    if (rank == 0) p.scale[first_channel + threadIdx.x] = scaler.scale;
  }
  const bool moderate = share_scalers(scaler);
  arrive_in_cluster();

  uint8_t* target = p.codes.row<uint8_t>(first_channel + own) + row;
  if (has_patch) {
    encode_lines<T>(
        p.rule, moderate, [&](int j) { return scalers[own + j]; },
        [&](int j) { return down_column(patch, j); },
        [&](int j, const Codes& codes) { store_whole<Codes>(target + j * p.codes.stride, codes); });
  }
  wait_for_cluster();
#endif
}

}  // namespace

bool strips_serve(const QuantizeParams& p, const Device& device) {
  const bool by_channel = p.grouping.group_rows == 1 && p.grouping.groups_across == 1;
  const bool aligned = p.grouping.matrix_rows % kChunk == 0 && p.columns % kChunk == 0 &&
                       p.x.rows_aligned(16) && p.codes.rows_aligned(kChunk);
  return device.hopper() && p.transposed && by_channel && aligned && p.rows > 0 && p.columns > 0 &&
         lay_out_strips(p);
}

Status quantize_strips(const QuantizeParams& p, const Queue& queue) {
  const StripLayout layout = *lay_out_strips(p);
  const Grid grid = {.blocks = p.rows / p.grouping.matrix_rows * layout.per_matrix * layout.blocks,
                     .threads = layout.threads,
                     .cluster = int(layout.blocks)};
  const auto kernel = with_float_type(p.x.dtype, [&]<class T>(T) {
    return layout.threads == kFewThreads ? quantize_strip<T, kFewThreads>
                                         : quantize_strip<T, kManyThreads>;
  });
  return launch(kernel, grid, queue, p, layout, queue.release);
}

}  // namespace jq::cuda
