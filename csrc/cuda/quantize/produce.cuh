// Loads a thread's share of a row, and applies the producer to it.
#pragma once

#include "cuda/quantize/producers.cuh"
#include "cuda/quantize/reduce.cuh"
#include "cuda/quantize/share.cuh"

namespace jq::cuda {

// Adds up the sums of a row's chunks. The layout depends on the number of rows, but a row's result
// must not, so all layouts add in the same binary tree: that of threads with `kNormChunks` chunks,
// which add their own first, then over lanes, warps and blocks. A thread with eight chunks does the
// work of two such threads, and threads with one chunk do it in fours, eight lanes apart.
template <int kCount>
__device__ __forceinline__ float sum_over_row(const float (&sums)[kCount], Scope row) {
  const auto add_four = [](const float* four) { return (four[0] + four[1]) + (four[2] + four[3]); };
  if constexpr (kCount == 1) {
    float sum = sums[0] + __shfl_xor_sync(kAllLanes, sums[0], 8);
    sum += __shfl_xor_sync(kAllLanes, sum, 16);
    return reduce_over_warps<Sum, Sum>(Sum::over_lanes(sum, 8), row);
  } else if constexpr (kCount == kNormChunks) {
    return reduce<Sum, Sum>(add_four(sums), row);
  } else {
    static_assert(kCount == 2 * kNormChunks);
    const float low = Sum::over_lanes(add_four(sums), kWarpSize);
    return reduce_over_warps<Sum, Sum>(low + Sum::over_lanes(add_four(sums + 4), kWarpSize), row);
  }
}

// For a row that is too long for a block or a cluster, each block sums all of it.
template <class T>
__device__ float reread_squares(const QuantizeParams& p, int64_t row) {
  const int lane = threadIdx.x % kWarpSize;
  const int offset = ((threadIdx.x - lane) * kNormChunks + lane) * kChunk;
  float squares = 0.0f;
#pragma unroll 1
  for (int start = 0; start < p.columns; start += blockDim.x * kNormChunks * kChunk) {
    float sums[kNormChunks];
#pragma unroll
    for (int i = 0; i < kNormChunks; ++i) {
      const Window<false> window = {start + offset + i * kWarpSize * kChunk, 0, int(p.columns)};
      Chunk<T> x = window.load(p.x.row<T>(row));
      if (p.second.data) x = combine(x, window.load(p.second.row<T>(row)), Add{});
      sums[i] = sum_of_squares(x);
    }
    squares += sum_over_row(sums, Scope::block());
    __syncthreads();  // before the reduction's shared memory is written again
  }
  return squares;
}

// `weigh_chunk(i, chunk)` multiplies by the weight.
template <class T, int kCount, Form kForm, class Weigh>
__device__ __forceinline__ void normalise(const QuantizeParams& p, const RowLayout& layout,
                                          const Share<kCount, kForm>& share, Chunk<T> (&x)[kCount],
                                          Weigh weigh_chunk) {
  float squares;
  if (share.kAligned || share.kCommon || layout.cluster == layout.blocks_per_row) {
    float sums[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = sum_of_squares(x[i]);
    const Scope row = share.kCommon ? Scope::block() : Scope::of(layout.threads, layout.cluster);
    squares = sum_over_row(sums, row);
  } else {
    squares = reread_squares<T>(p, share.row);
  }
  const float inverse_rms = 1.0f / sqrtf(squares / float(int(p.columns)) + p.eps);
  keep_packed(x);

#pragma unroll
  for (int i = 0; i < kCount; ++i) x[i] = weigh_chunk(i, scale_by(x[i], inverse_rms));
  if (isinf(inverse_rms)) {  // which has turned the zeros that pad the row into NaNs
#pragma unroll
    for (int i = 0; i < kCount; ++i) share.window(i).clear_outside(x[i]);
  }
}

// Shifting takes so many registers and instructions that too few rows are in flight to keep memory
// busy. So one thread of each row also asks L2 for a later row.
template <class T>
__device__ __forceinline__ void prefetch_row(const QuantizeParams& p, const Matrix& matrix,
                                             unsigned row) {
#if __CUDA_ARCH__ == 900
  if (row >= unsigned(p.rows)) return;
  const auto start = reinterpret_cast<uintptr_t>(matrix.row<T>(row)) / 16 * 16;
  const uint32_t bytes = uint32_t(p.columns) * sizeof(T) / 16 * 16;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

// All the loads start before any is waited for.
template <bool kTwoInputs, class T, int kCount, Form kForm>
__device__ __forceinline__ void load_inputs(const QuantizeParams& p,
                                            const Share<kCount, kForm>& share,
                                            Chunk<T> (&x)[kCount], Chunk<T> (&second)[kCount]) {
  if constexpr (is_shifted(kForm)) {
    const ShiftedLoad<T, kCount> first(p, p.x, share);
    if constexpr (kTwoInputs) ShiftedLoad<T, kCount>(p, p.second, share).finish(share, second);
    first.finish(share, x);
  } else {
    share.load(p.x.row<T>(share.row), x);
    if (kTwoInputs) share.load(p.second.row<T>(share.row), second);
    share.load_edges(p.x.row<T>(share.row), x);
    if (kTwoInputs) share.load_edges(p.second.row<T>(share.row), second);
  }
}

// Makes one input of two, and stores it if it is a residual sum.
template <Producer kProducer, class T, int kCount, Form kForm>
__device__ __forceinline__ void join_inputs(const QuantizeParams& p, Pass pass,
                                            const Share<kCount, kForm>& share,
                                            Chunk<T> (&x)[kCount],
                                            const Chunk<T> (&second)[kCount]) {
  if constexpr (has_two_inputs(kProducer)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      x[i] = kProducer == Producer::kSiluMul ? silu_mul(x[i], second[i])
                                             : combine(x[i], second[i], Add{});
    }
  }
  if constexpr (kProducer == Producer::kAddRmsNorm) {
    if (pass != Pass::kMeasure) share.store(p.sum.row<T>(share.row), x);
  }
}

template <class T, Producer kProducer, int kCount, Form kForm>
__device__ __forceinline__ void produce(const QuantizeParams& p, const RowLayout& layout, Pass pass,
                                        const Share<kCount, kForm>& share, Chunk<T> (&x)[kCount]) {
  if (is_shifted(kForm) && layout.rows_ahead && !(blockIdx.x | threadIdx.x)) {
    prefetch_row<T>(p, p.x, share.row + layout.rows_ahead);
    if (has_two_inputs(kProducer)) prefetch_row<T>(p, p.second, share.row + layout.rows_ahead);
  }
  Chunk<T> second[kCount];
  load_inputs<has_two_inputs(kProducer)>(p, share, x, second);
  join_inputs<kProducer>(p, pass, share, x, second);
  if constexpr (normalises(kProducer)) {
    // A weight loaded early costs no time, but takes registers from other rows in flight.
    constexpr bool kLoadsEarly = (kForm == Form::kBlockTeams && kCount <= 4) || is_shifted(kForm);
    const T* weight = static_cast<const T*>(p.weight.data);
    if (kLoadsEarly) {
      share.load(weight, second);
      share.load_edges(weight, second);
    }
    normalise(p, layout, share, x, [&](int i, const Chunk<T>& normed) {
      if (kLoadsEarly) return combine(normed, second[i], Multiply{});
      if (share.kAligned || p.weight.dtype == kDTypeOf<T>) {
        return combine(normed, share.window(i).load(weight + share.first_column), Multiply{});
      }
      return weigh(normed, p.weight, share.first_column, share.window(i));
    });
  }
}

}  // namespace jq::cuda
