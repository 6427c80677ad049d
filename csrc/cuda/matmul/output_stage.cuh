// Stores one warp's 16 rows of a tile. A 16-bit output passes through shared memory, from where TMA
// writes it out while the warp goes on to its next tile.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/matmul/epilogue.cuh"
#include "cuda/matmul/wgmma.cuh"

namespace jq::cuda {

inline bool tma_can_store(const MatmulParams& p) {
  return size_of(p.out.dtype) == 2 && p.out.rows_aligned(16) && p.out.stride >= p.n && p.n % 8 == 0;
}

// A float32 output goes straight from the registers. `pair` is as for `OutputStage::fill`.
template <int kColumns, class Pair>
__device__ __forceinline__ void store_floats(const MatmulParams& p, int row, int column,
                                             Pair pair) {
  row += row_of_sum(0);
  column += column_of_sum(0);
  float* const targets[] = {p.out.row<float>(row) + column, p.out.row<float>(row + 8) + column};
  const int columns_left = int(p.n) - column;
  const int room[] = {row < int(p.m) ? columns_left : 0, row + 8 < int(p.m) ? columns_left : 0};
  const bool in_pairs = p.n % 2 == 0 && p.out.rows_aligned(8);
#pragma unroll
  for (int i = 0; i < kColumns / 2; i += 2) {
    const int side = i / 2 % 2, across = i / 4 * 8;
    const float2 values = pair(i);
    if (in_pairs & (across < room[side]))
      *reinterpret_cast<float2*>(targets[side] + across) = values;
    if (!in_pairs & (across < room[side])) targets[side][across] = values.x;
    if (!in_pairs & (across + 1 < room[side])) targets[side][across + 1] = values.y;
  }
}

template <int kColumns>
class alignas(1024) OutputStage {
 public:
  __device__ void wait_until_free() const {
    cute::tma_store_wait<0>();
    __syncwarp();
  }

  // `pair(i)` gives the two outputs that stand where wgmma's sums i and i + 1 do.
  template <class T, class Pair>
  __device__ __forceinline__ void fill(Pair pair) {
    // A box is finished before it is stored, because no read of the scales can pass a store.
    constexpr int kWords = kBoxColumns / 4;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      uint32_t words[kWords];
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const float2 values = pair(2 * (box * kWords + i));
        words[i] = round_pair<T>(values.x, values.y);
      }
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        uint4& piece = swizzled(box, lane() % 16, i / 2 + lane() / 16);
        cute::SM90_U32x4_STSM_N::copy(words[i], words[i + 1], words[i + 2], words[i + 3],
                                      reinterpret_cast<cute::uint128_t&>(piece));
      }
    }
  }

  __device__ void send(const CUtensorMap& map, int row, int column) const {
    cute::tma_store_fence();
    __syncwarp();
    if (!cute::elect_one_sync()) return;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      cute::SM90_TMA_STORE_3D::copy(&map, pieces_[box], column + box * kBoxColumns, row, 0);
    }
    cute::tma_store_arrive();
  }

  // For rows that TMA cannot address.
  __device__ void copy_out(const MatmulParams& p, int row, int column) {
    __syncwarp();
#pragma unroll 2
    for (int i = 0; i < kWarpRows; ++i) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const uint32_t pair =
            reinterpret_cast<uint32_t*>(&swizzled(box, i, lane() / 4))[lane() % 4];
        store_rounded_pair(p, row + i, column + box * kBoxColumns + 2 * lane(), pair);
      }
    }
  }

 private:
  static constexpr int kBoxColumns = 64, kBoxes = kColumns / kBoxColumns;

  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ uint4& swizzled(int box, int row, int piece) {
    return pieces_[box][row][piece ^ row % 8];
  }

  uint4 pieces_[kBoxes][kWarpRows][8];
};

}  // namespace jq::cuda
