// How a tile of `kM` rows of `a` by `kN` rows of `b` lies over the multiplying warps.
#pragma once

#include <numeric>

#include "cuda/matmul/wgmma.cuh"

namespace jq::cuda {

struct Place {
  int row, column;  // in the tile of the output
};

template <int kTileM, int kTileN, bool kSwap, int kProductParts>
struct WarpTiling {
  static constexpr int kM = kTileM, kN = kTileN, kParts = kProductParts;
  static constexpr bool kSwapped = kSwap;

  static constexpr int kPartColumns = kN / kParts;  // the parts lie side by side
  static constexpr int kHeight = kSwap ? kN : kM, kWidth = kSwap ? kM : kN;  // as wgmma sees them
  static constexpr int kWarps = kHeight / kWarpRows, kThreads = kWarps * kWarpSize;
  static constexpr int kSums = kWidth / 2;  // of each thread

  // This many neighbouring columns always lie in one block of the weight's scales.
  static constexpr int kScaleSpan = std::gcd(kPartColumns, kScaleBlock);

  // Where a thread's first sum lies.
  __device__ static Place first_place(int warp) {
    const int lane = threadIdx.x % kWarpSize;
    return oriented(warp * kWarpRows + lane / 4, lane % 4 * 2);
  }

  // How far sum i lies from that.
  __device__ static constexpr Place offset(int i) {
    return oriented(i / 2 % 2 * 8, i / 4 * 8 + i % 2);
  }

  __device__ static constexpr Place oriented(int down, int across) {
    return kSwap ? Place{across, down} : Place{down, across};
  }
};

}  // namespace jq::cuda
