// A tile's codes on their way out through shared memory, so that lines at any address are stored
// with aligned vectors.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/patch.cuh"

namespace jq::cuda {

class alignas(16) StagedLines {
 public:
  static constexpr int kVector = sizeof(uint4);

  // Line `i` of the patch whose lines start at `first_line`, from `offset` on.
  __device__ void put(int first_line, int i, int offset, const Codes& codes) {
    store_whole<Codes>(&lines_[i][first_line / kChunk][offset], codes);
  }

  // By the whole block, after a barrier. Stores `length` codes of each of the first `count` lines.
  template <bool kAligned, class TargetOf>
  __device__ __forceinline__ void drain(int count, int length, TargetOf target_of) const {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kLanes;
#pragma unroll
    for (int first = 0; first < kTile / kChunk; first += kWarpSize / kLanes) {
      const int patch = first + threadIdx.x % kWarpSize / kLanes, line = patch * kChunk + warp;
      if (line < count) copy<kAligned>(lines_[warp][patch], target_of(line), length, lane);
    }
  }

 private:
  static constexpr int kLanes = kTile / kVector;  // to a line

  template <bool kAligned>
  __device__ __forceinline__ static void copy(const uint8_t* source, uint8_t* target, int length,
                                              int lane) {
    const int head =
        kAligned ? 0 : min(length, int(-reinterpret_cast<uintptr_t>(target) % kVector));
    const int tail = head + (length - head) / kVector * kVector, own = head + lane * kVector;
    if (own < tail) {
      const auto* words = reinterpret_cast<const uint32_t*>(source) + own / 4;
      const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * head); };
      *reinterpret_cast<uint4*>(target + own) = kAligned
                                                    ? *reinterpret_cast<const uint4*>(words)
                                                    : uint4{word(0), word(1), word(2), word(3)};
    }
#pragma unroll
    for (int i = lane, turn = 0; !kAligned && turn < kVector / kLanes; ++turn, i += kLanes) {
      if (i < head) target[i] = source[i];
      if (tail + i < length) target[tail + i] = source[tail + i];
    }
  }

  // The padding spreads neighbouring patches over the banks.
  uint8_t lines_[kChunk][kTile / kChunk][kTile + kVector];
};

}  // namespace jq::cuda
