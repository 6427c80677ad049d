// Moves the chunks of rows that are not aligned, with aligned accesses. Chunks start at multiples
// of eight columns as in an aligned row, so groups, the weight and a norm's sum need no special
// case.
#pragma once

#include "cuda/chunk.cuh"
#include "cuda/launch.cuh"
#include "cuda/quantize/row_layout.h"

namespace jq::cuda {

// Two consecutive aligned vectors of 16 bytes.
struct alignas(16) VectorPair {
  uint32_t words[8];
};

// Takes from each pair the 16 bytes that start at `offset`, which is the same in the whole warp.
// Registers cannot be indexed, so each whole word of the offset has a branch.
template <class Vector, int kCount>
__device__ __forceinline__ void extract(const VectorPair (&pairs)[kCount], int offset,
                                        Vector (&vectors)[kCount]) {
  const auto from_word = [&](int first) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      const uint32_t* words = pairs[i / 4].words + first + i % 4;
      vectors[i / 4].words[i % 4] = __funnelshift_r(words[0], words[1], 8 * offset);
    }
    keep_packed(vectors);  // keeps the branches from being merged into many selections
  };
  if (offset & 8) {
    offset & 4 ? from_word(3) : from_word(2);
  } else {
    offset & 4 ? from_word(1) : from_word(0);
  }
}

// Loads the two aligned vectors that each chunk of 16-bit values straddles. They may reach into the
// neighbouring rows, but never outside the matrix.
template <class T, int kCount>
class ShiftedLoad {
 public:
  template <class Share>
  __device__ ShiftedLoad(const QuantizeParams& p, const Matrix& matrix, const Share& share)
      : source_(matrix.row<T>(share.row) + share.first_column),
        offset_(reinterpret_cast<uintptr_t>(source_) % 16),
        skips_first_((share.row == 0) & (share.first_column == 0) & (offset_ > 0)),
        end_(share.row + 1 < unsigned(p.rows)
                 ? share.end
                 : min(share.end, int(p.columns) - share.first_column - 2 * kChunk)) {
    const T* aligned = source_ - offset_ / sizeof(T);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      pairs_[i] = {};
      if (i * share.step < end_ && (i > 0 || !skips_first_)) {
        pairs_[i] = *reinterpret_cast<const VectorPair*>(aligned + i * share.step);
      }
    }
  }

  // This waits for memory, so it comes after every input's constructor.
  template <class Share>
  __device__ __forceinline__ void finish(const Share& share, Chunk<T> (&chunks)[kCount]) const {
    extract(pairs_, offset_, chunks);
    if (!skips_first_ && (kCount - 1) * share.step + kChunk <= end_) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto window = share.window(i);
      if (window.any() && (window.column + kChunk > end_ || (i == 0 && skips_first_))) {
        chunks[i] = window.load_part(source_);
      }
    }
  }

 private:
  const T* source_;
  int offset_;        // in bytes, from the last aligned address
  bool skips_first_;  // the first chunk's pair would start before the matrix
  int end_;           // of the chunks whose pairs end within the matrix
  VectorPair pairs_[kCount];
};

// A warp's chunks are one stretch of the row. They pass through shared memory, from which the warp
// stores whole sectors, and the bytes before and after those one by one.
template <class T, int kCount, class Share>
__device__ __forceinline__ void store_shifted(T* row_start, const Share& share,
                                              const Chunk<T> (&chunks)[kCount]) {
  constexpr int kSector = 32, kElements = kCount * kWarpSize * kChunk;
  static_assert(kElements * sizeof(T) < kStagingBytes);
  extern __shared__ uint4 staging[];
  uint8_t* staged = reinterpret_cast<uint8_t*>(staging) + threadIdx.x / kWarpSize * kStagingBytes;
  const int lane = threadIdx.x % kWarpSize;
  const int first_column = __shfl_sync(kAllLanes, share.first_column, 0);
  const int size = max(0, min(__shfl_sync(kAllLanes, share.end, 0), kElements)) * int(sizeof(T));

  T* own = reinterpret_cast<T*>(staged) + (share.first_column - first_column);
#pragma unroll
  for (int i = 0; i < kCount; ++i) store_whole<Chunk<T>>(own + i * share.step, chunks[i]);
  __syncwarp();

  uint8_t* target = reinterpret_cast<uint8_t*>(row_start + first_column);
  const int head = min(size, int(-reinterpret_cast<uintptr_t>(target) % kSector));
  const int vectors = (size - head) >> 4, tail = head + 16 * vectors;
  constexpr int kTurns = kElements * sizeof(T) / 16 / kWarpSize;
  VectorPair pairs[kTurns];
  Chunk<uint16_t> shifted[kTurns];
#pragma unroll
  for (int i = 0; i < kTurns; ++i) {
    pairs[i] =
        *reinterpret_cast<const VectorPair*>(staged + (head & 16) + 16 * (i * kWarpSize + lane));
  }
  extract(pairs, head, shifted);
  auto* to = reinterpret_cast<Chunk<uint16_t>*>(target + head) + lane;
#pragma unroll
  for (int i = 0; i < kTurns; ++i) {
    if (i * kWarpSize + lane < vectors) to[i * kWarpSize] = shifted[i];
  }
  if (lane < head) target[lane] = staged[lane];
  if (tail + lane < size) target[tail + lane] = staged[tail + lane];
  __syncwarp();
}

}  // namespace jq::cuda
