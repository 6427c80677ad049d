// A block of 256 threads covers a 128 x 128 tile, and each thread an 8 x 8 patch of it, which the
// thread can transpose in its own registers.
#pragma once

#include "cuda/chunk.cuh"

namespace jq::cuda {

inline constexpr int kTile = 128;
inline constexpr int kTileThreads = kTile * kTile / (kChunk * kChunk);

struct Patch {
  int row, column;  // in the tile
};

// A warp that transposes is 4 patches wide and 8 tall, so that it both reads and writes runs of
// whole sectors. Otherwise it lies along the rows.
template <bool kTransposes>
__device__ __forceinline__ Patch patch_of_thread() {
  const int thread = threadIdx.x;
  if (!kTransposes) return {thread / 16 * kChunk, thread % 16 * kChunk};
  return {(thread / 128 * 8 + thread % 32 / 4) * kChunk,
          (thread % 128 / 32 * 4 + thread % 4) * kChunk};
}

// The part of `row` that a patch at `column` covers, in a matrix that ends at `rows`, `columns`.
template <bool kAligned>
__device__ __forceinline__ Window<kAligned> patch_window(int row, int column, int rows,
                                                         int columns) {
  return {column, 0, row < rows ? columns : 0};
}

template <class T>
__device__ __forceinline__ Floats down_column(const Chunk<T> (&patch)[kChunk], int j) {
  Floats values;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] = widen(patch[i])[j];
  return values;
}

}  // namespace jq::cuda
