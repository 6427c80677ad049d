// How the row kernel spreads a row over threads.
#pragma once

#include <cutlass/fast_math.h>

#include "cuda/quantize/kernels.h"

namespace jq::cuda {

inline constexpr int kMaxRowThreads = 512;

// The part of a group that lies in one row belongs to one or more teams. A team is a few lanes of a
// warp, or a whole block. A thread's chunks are interleaved with those of the other lanes.
struct RowLayout {
  bool aligned;
  int chunks;          // for each thread
  int lanes;           // in a team: a power of two up to 32, or else `threads`
  int lane_bits;       // the low bits of `threadIdx.x` that say which lane
  int threads;         // along the row, in one block
  int teams_per_block;
  int rows_per_block;  // more than one only if `threads` is at most 32
  int blocks_per_row;
  int cluster;         // 1, or `blocks_per_row`
  cutlass::FastDivmod teams_per_group;
};

// The most chunks that a thread holds, of each input.
constexpr int max_chunks(Producer producer, DType dtype) {
  return !has_two_inputs(producer) && dtype != DType::kFloat32 ? 8 : 4;
}

RowLayout lay_out_rows(const QuantizeParams& params, const Device& device);

}  // namespace jq::cuda
