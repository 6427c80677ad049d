// The row kernel: load into registers, produce, measure, encode. The producer and the input dtype
// are template parameters; the grouping and the rule are run-time values.
#include "cuda/quantize/encode.cuh"
#include "cuda/quantize/producers.cuh"
#include "cuda/quantize/range.cuh"
#include "cuda/quantize/share.cuh"

namespace jq::cuda {
namespace {

// Stops the compiler from keeping widened copies of the chunks, which take twice the registers.
template <class T, int kCount>
__device__ __forceinline__ void keep_packed(Chunk<T> (&chunks)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int j = 0; j < Chunk<T>::kWords; ++j) asm volatile("" : "+r"(chunks[i].words[j]));
  }
}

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

template <class T, int kCount, bool kAligned>
__device__ __forceinline__ void normalise(const QuantizeParams& p, const RowLayout& layout,
                                          const Share<kCount, kAligned>& share, Chunk<T> (&x)[kCount]) {
  const bool same_dtype = kAligned || p.weight.dtype == kDTypeOf<T>;
  Chunk<T> weight[kCount];
  if (same_dtype) share.load(static_cast<const T*>(p.weight.data), weight);

  float squares = 0.0f;
  if (kAligned || layout.cluster == layout.blocks_per_row) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) squares += sum_of_squares(x[i]);
  } else {
    squares = reread_squares<T>(p, share.row);
  }
  squares = reduce<Sum, Sum>(squares, {layout.threads, layout.cluster});
  keep_packed(x);
  const float inverse_rms = 1.0f / sqrtf(squares / float(int(p.columns)) + p.eps);

#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Chunk<T> normed = scale_by(x[i], inverse_rms);
    x[i] = same_dtype ? combine(normed, weight[i], Multiply{})
                      : weigh(normed, p.weight, share.first_column, share.window(i));
  }
}

template <class T, Producer kProducer, int kCount, bool kAligned>
__device__ __forceinline__ void produce(const QuantizeParams& p, const RowLayout& layout, Pass pass,
                                        const Share<kCount, kAligned>& share, Chunk<T> (&x)[kCount]) {
  share.load(p.x.row<T>(share.row), x);
  if constexpr (has_two_inputs(kProducer)) {
    Chunk<T> second[kCount];
    share.load(p.second.row<T>(share.row), second);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      x[i] = kProducer == Producer::kSiluMul ? silu_mul(x[i], second[i]) : combine(x[i], second[i], Add{});
    }
  }
  if (kProducer == Producer::kAddRmsNorm && pass != Pass::kMeasure) share.store(p.sum.row<T>(share.row), x);
  if constexpr (normalises(kProducer)) normalise(p, layout, share, x);
}

template <class T, Producer kProducer, int kCount, bool kAligned>
__global__ void __launch_bounds__(kMaxRowThreads, sizeof(T) == 4 || (kCount == 8 && normalises(kProducer)) ? 1 : kProducer == Producer::kPlain && kCount <= 4 ? 3 : 2)
    row_kernel(const QuantizeParams p, const RowLayout layout, const Pass pass) {
  let_next_kernel_start();
  // Encoding runs backwards after a measuring pass, which leaves the last rows in L2.
  const Share<kCount, kAligned> share(p, layout, pass == Pass::kEncode && p.given_high);
  const int64_t group = p.grouping.first_group_of_row(share.row) + share.group;
  wait_for_previous_kernel();

  // Asked for first, so that it arrives with the values.
  Known known;
  if (pass == Pass::kEncode) known = p.known(group);
  Chunk<T> x[kCount];
  produce<T, kProducer>(p, layout, pass, share, x);

  if (pass != Pass::kEncode) {
    const bool symmetric = !has_zero_point(p.rule);
    const Scope scope = {layout.lanes, pass == Pass::kWhole ? layout.teams_per_group.divisor : 1};
    const Range own = measure(x, [&](int i) { return share.window(i); }, symmetric);
    known.range = reduce(own, scope, symmetric);
    if (pass == Pass::kMeasure) {
      if (share.leader) merge_into_memory(p, group, known.range);
      return;
    }
  }
  const Scaler scaler = p.scaler(known);
  if (pass == Pass::kWhole && share.leader && share.part == 0) p.store_scaler(group, scaler);

  Codes codes[kCount];
  with_encoder(p, scaler, [&](auto encode) {
    keep_packed(x);
#pragma unroll
    for (int i = 0; i < kCount; ++i) codes[i] = encode(widen(x[i]));
  });
  share.store(p.codes.row<uint8_t>(share.row), codes);
}

template <class T, Producer kProducer>
auto kernel_for(const RowLayout& layout) {
  if constexpr (std::is_same_v<T, bfloat16>) {  // TUNING
    if (layout.aligned && layout.chunks == 2) return row_kernel<T, kProducer, 2, true>;
    if (!layout.aligned && layout.chunks <= 2) return row_kernel<T, kProducer, 2, false>;
  }
  if constexpr (max_chunks(kProducer, kDTypeOf<T>) == 8) {
    if (layout.chunks > 4) return layout.aligned ? row_kernel<T, kProducer, 8, true> : row_kernel<T, kProducer, 8, false>;
  }
  if (!layout.aligned) return row_kernel<T, kProducer, 4, false>;
  return layout.chunks == 1 ? row_kernel<T, kProducer, 1, true> : row_kernel<T, kProducer, 4, true>;
}

template <class T>
auto kernel_for(Producer producer, const RowLayout& layout) {
  switch (producer) {
    case Producer::kPlain: return kernel_for<T, Producer::kPlain>(layout);
    case Producer::kSiluMul: return kernel_for<T, Producer::kSiluMul>(layout);
    case Producer::kRmsNorm: return kernel_for<T, Producer::kRmsNorm>(layout);
    default: return kernel_for<T, Producer::kAddRmsNorm>(layout);
  }
}

}  // namespace

Status quantize_rows(const QuantizeParams& p, Pass pass, const Queue& queue) {
  constexpr int64_t kMaxGridY = 65535;
  const RowLayout layout = lay_out_rows(p, queue.device);
  const auto kernel = with_float_type(p.x.dtype, [&]<class T>(T) { return kernel_for<T>(p.producer, layout); });
  const int64_t blocks_down = ceil_div<int64_t>(p.rows, layout.rows_per_block);
  const int64_t layers = ceil_div(blocks_down, kMaxGridY);
  const Grid grid = {.blocks = layout.blocks_per_row,
                     .threads = dim3(layout.threads, layout.rows_per_block),
                     .cluster = layout.cluster,
                     .blocks_y = unsigned(ceil_div(blocks_down, layers)),
                     .blocks_z = unsigned(layers)};
  return launch(kernel, grid, queue, p, layout, pass);
}

}  // namespace jq::cuda
