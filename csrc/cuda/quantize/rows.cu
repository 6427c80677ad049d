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

template <class T, int kCount, Form kForm>
__device__ __forceinline__ void normalise(const QuantizeParams& p, const RowLayout& layout,
                                          const Share<kCount, kForm>& share,
                                          Chunk<T> (&x)[kCount]) {
  // A weight loaded early costs no time, but takes registers from other rows in flight.
  constexpr bool kLoadsEarly = kForm == Form::kBlockTeams && kCount <= 4;
  const T* weight = static_cast<const T*>(p.weight.data);
  Chunk<T> early_weight[kCount];
  if (kLoadsEarly) share.load(weight, early_weight);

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
  for (int i = 0; i < kCount; ++i) {
    const Chunk<T> normed = scale_by(x[i], inverse_rms);
    if (kLoadsEarly) {
      x[i] = combine(normed, early_weight[i], Multiply{});
    } else if (share.kAligned || p.weight.dtype == kDTypeOf<T>) {
      x[i] = combine(normed, share.window(i).load(weight + share.first_column), Multiply{});
    } else {
      x[i] = weigh(normed, p.weight, share.first_column, share.window(i));
    }
  }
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
  if constexpr (normalises(kProducer)) normalise(p, layout, share, x);
}

// Blocks of the largest size that should fit on a multiprocessor; this caps the registers.
constexpr int resident_blocks(DType dtype, Producer producer, int chunks, Form form) {
  if (dtype == DType::kFloat32) return 1;
  const bool holds_one_input =
      producer == Producer::kPlain || (producer == Producer::kRmsNorm && form == Form::kQuadTeams);
  return holds_one_input && chunks <= 4 && form != Form::kUnaligned ? 3 : 2;
}

template <class T, Producer kProducer, int kCount, Form kForm>
__global__ void __launch_bounds__(kMaxRowThreads,
                                  resident_blocks(kDTypeOf<T>, kProducer, kCount, kForm))
    row_kernel(QuantizeParams p, const RowLayout layout, const Pass pass) {
  using Share = Share<kCount, kForm>;
  if (Share::kCommon) {  // true already; saying so removes code
    p.zero_point = nullptr;
    p.given_low = p.given_high = nullptr;
  }
  // Encoding runs backwards after a measuring pass, which leaves the last rows in L2.
  const Share share(p, layout, pass == Pass::kEncode && p.given_high);
  const int64_t group = share.group + (Share::kCommon ? share.row * p.grouping.groups_across
                                                      : p.grouping.first_group_of_row(share.row));
  const bool measures = kForm == Form::kQuadTeams || pass != Pass::kEncode;
  begin_kernel();

  // Asked for first, so that it arrives with the values.
  Known known;
  if (!measures) known = Share::kCommon ? Known{*p.scale} : p.known(group);
  Chunk<T> x[kCount];
  produce<T, kProducer>(p, layout, pass, share, x);

  const bool symmetric = !p.zero_point;
  Range own = {0.0f, INFINITY};
  if (measures || divides(p.rule)) {
    own = measure(x, [&](int i) { return share.window(i); }, symmetric);
  }
  if (measures) {
    const int blocks = pass == Pass::kWhole ? layout.teams_per_group.divisor : 1;
    const Scope team = kForm == Form::kBlockTeams  ? Scope::block()
                       : kForm == Form::kQuadTeams ? Scope::of(4)
                                                   : Scope::of(layout.lanes, blocks);
    known.range = reduce(own, team, symmetric);
    if (!Share::kCommon && pass == Pass::kMeasure) {
      if (share.leader) merge_into_memory(p, group, known.range);
      return;
    }
  }
  const Scaler scaler =
      measures ? dynamic_scaler(p.rule, known.range, p.amax_bounds()) : p.scaler(known);
  if (measures && share.leader && share.part == 0) p.store_scaler(group, scaler);

  Codes codes[kCount];
  with_encoder(p, scaler, own.high, [&](auto encode) {
    keep_packed(x);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i > 4 && i >= layout.chunks) break;  // odd lengths leave the last few empty
      codes[i] = encode(widen(x[i]));
    }
  });
  share.store(p.codes.row<uint8_t>(share.row), codes);
}

template <class T, Producer kProducer, Form kForm>
auto kernel_for(int chunks) {
  if constexpr (max_chunks(kProducer, kDTypeOf<T>, kForm) == 8) {
    if (chunks > 4) return row_kernel<T, kProducer, 8, kForm>;
  }
  if constexpr (kForm == Form::kBlockTeams) {
    if (chunks == 1) return row_kernel<T, kProducer, 1, kForm>;
  }
  return row_kernel<T, kProducer, 4, kForm>;
}

template <class T, Producer kProducer>
auto kernel_for(const RowLayout& layout) {
  if constexpr (sizeof(T) == 2) {
    if (layout.form == Form::kBlockTeams) {
      return kernel_for<T, kProducer, Form::kBlockTeams>(layout.chunks);
    }
    if (layout.form == Form::kQuadTeams) {
      return kernel_for<T, kProducer, Form::kQuadTeams>(layout.chunks);
    }
  }
  return layout.form == Form::kAligned ? kernel_for<T, kProducer, Form::kAligned>(layout.chunks)
                                       : kernel_for<T, kProducer, Form::kUnaligned>(layout.chunks);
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
  const RowLayout layout = lay_out_rows(p, queue.device);
  const auto kernel =
      with_float_type(p.x.dtype, [&]<class T>(T) { return kernel_for<T>(p.producer, layout); });
  const int64_t blocks_down = ceil_div<int64_t>(p.rows, layout.rows_per_block);
  const int64_t layers = ceil_div(blocks_down, kMaxGridRows);
  const Grid grid = {.blocks = layout.blocks_per_row,
                     .threads = dim3(layout.threads, layout.rows_per_block),
                     .cluster = layout.cluster,
                     .blocks_y = unsigned(ceil_div(blocks_down, layers)),
                     .blocks_z = unsigned(layers)};
  return launch(kernel, grid, queue, p, layout, pass);
}

}  // namespace jq::cuda
