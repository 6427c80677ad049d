// Loads a thread's share of a row, and applies the producer to it.
#pragma once

#include "cuda/quantize/producers.cuh"
#include "cuda/quantize/reduce.cuh"
#include "cuda/quantize/share.cuh"

namespace jq::cuda {

// For a row that is too long for a block or a cluster, each block sums all of it.
template <class T>
__device__ float reread_squares(const QuantizeParams& p, int64_t row) {
  float squares = 0.0f;
#pragma unroll 1
  for (int column = threadIdx.x * kChunk; column < p.columns; column += blockDim.x * kChunk) {
    const Window<false> window = {column, 0, int(p.columns)};
    Chunk<T> x = window.load(p.x.row<T>(row));
    if (p.second.data) x = combine(x, window.load(p.second.row<T>(row)), Add{});
    squares += sum_of_squares(x);
  }
  return squares;
}

// `weigh_chunk(i, chunk)` multiplies by the weight.
template <class T, int kCount, Form kForm, class Weigh>
__device__ __forceinline__ void normalise(const QuantizeParams& p, const RowLayout& layout,
                                          const Share<kCount, kForm>& share, Chunk<T> (&x)[kCount],
                                          Weigh weigh_chunk) {
  float squares = 0.0f;
  if (share.kAligned || layout.cluster == layout.blocks_per_row) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) squares += sum_of_squares(x[i]);
  } else {
    squares = reread_squares<T>(p, share.row);
  }
  const Scope row = share.kCommon ? Scope::block() : Scope::of(layout.threads, layout.cluster);
  const float inverse_rms =
      1.0f / sqrtf(reduce<Sum, Sum>(squares, row) / float(int(p.columns)) + p.eps);
  keep_packed(x);

#pragma unroll
  for (int i = 0; i < kCount; ++i) x[i] = weigh_chunk(i, scale_by(x[i], inverse_rms));
  if (isinf(inverse_rms)) {  // which has turned the zeros that pad the row into NaNs
#pragma unroll
    for (int i = 0; i < kCount; ++i) share.window(i).clear_outside(x[i]);
  }
}

template <class T, Producer kProducer, int kCount, Form kForm>
__device__ __forceinline__ void produce(const QuantizeParams& p, const RowLayout& layout, Pass pass,
                                        const Share<kCount, kForm>& share, Chunk<T> (&x)[kCount]) {
  Chunk<T> second[kCount];
  share.load(p.x.row<T>(share.row), x);
  if (has_two_inputs(kProducer)) share.load(p.second.row<T>(share.row), second);
  share.load_edges(p.x.row<T>(share.row), x);
  if constexpr (has_two_inputs(kProducer)) {
    share.load_edges(p.second.row<T>(share.row), second);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      x[i] = kProducer == Producer::kSiluMul ? silu_mul(x[i], second[i])
                                             : combine(x[i], second[i], Add{});
    }
  }
  if (kProducer == Producer::kAddRmsNorm && pass != Pass::kMeasure) {
    share.store(p.sum.row<T>(share.row), x);
  }
  if constexpr (normalises(kProducer)) {
    // A weight loaded early costs no time, but takes registers from other rows in flight.
    constexpr bool kLoadsEarly = kForm == Form::kBlockTeams && kCount <= 4;
    const T* weight = static_cast<const T*>(p.weight.data);
    if (kLoadsEarly) share.load(weight, second);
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
