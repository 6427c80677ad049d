// The product for few rows, whose cost is the time to read the weight.
//
// The operands swap sides: output channels fill the tensor cores' 64 rows, and the few tokens are
// the narrow side. The blocks of a cluster split K so that every multiprocessor has work, and then
// add their sums, in a fixed order, through each other's shared memory.
#include <algorithm>

#include "cuda/cluster.cuh"
#include "cuda/matmul/epilogue.cuh"
#include "cuda/matmul/mainloop.cuh"
#include "cuda/matmul/tensor_map.h"

namespace jq::cuda {
namespace {

constexpr int kMaxStages = 24;

template <Math kMath, int kTokens, int kChannels>
struct Streaming {
  static constexpr bool kBlockScaled = kMath == Math::kFp8Block;
  static constexpr int kConsumers = kChannels / kWarpgroupRows * kWarpgroupSize;
  static constexpr int kThreads = kConsumers + kWarpSize;

  using Pipe = Pipeline<kTokens, kChannels, kBlockScaled>;
  using Sum = SumOf<kMath>;
  // Takes the place of the stages after the main loop. The padding spreads stores over the banks.
  using Partials = Sum[kTokens][kChannels + 4];

  struct Terms {
    RowTerms token[kTokens];
    ColumnTerms channel[kChannels];
    int32_t channel_sum[kChannels];
  };

  // Shared memory holds the tiles, then the terms, then the pipeline's controls.
  __host__ __device__ static int tile_bytes(int stages) {
    const int bytes = stages * sizeof(typename Pipe::Tiles);
    return bytes > int(sizeof(Partials)) ? bytes : sizeof(Partials);
  }

  static int shared_bytes(int stages) {
    return tile_bytes(stages) + sizeof(Terms) + stages * sizeof(typename Pipe::Control);
  }

  struct Work {
    int token, channel;  // the first of each
    int first_step, steps;
    int rank;  // in the cluster

    __device__ Work(const MatmulParams& p, int splits) {
      const int tile = cute::cluster_id_in_grid().x;
      const int token_tiles = ceil_div(int(p.m), kTokens);
      token = token_tiles == 1 ? 0 : tile % token_tiles * kTokens;
      channel = (token_tiles == 1 ? tile : tile / token_tiles) * kChannels;
      rank = cute::block_rank_in_cluster();
      const int all_steps = ceil_div(int(p.k), kTileDepth);
      first_step = all_steps * rank / splits;
      steps = all_steps * (rank + 1) / splits - first_step;
    }
  };

  struct View {
    int warpgroup;

    __device__ const void* rows(const typename Pipe::Tiles& tiles) const {
      return tiles.b[warpgroup * kWarpgroupRows];
    }
    __device__ const void* columns(const typename Pipe::Tiles& tiles) const { return tiles.a; }

    template <int kColumns>
    __device__ auto factors(const typename Pipe::Scales& scales, int) const {
      float of_token[kColumns / 4];
#pragma unroll
      for (int i = 0; i < kColumns / 4; ++i) {
        of_token[i] = scales.a[i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2] * scales.b[warpgroup];
      }
      return [=](int i) { return of_token[i / 4 * 2 + i % 2]; };
    }
  };

  __device__ static void load(const MatmulParams& p, const OperandMaps& maps, const Work& work,
                              Pipe& pipeline, int hint) {
    const int matrix = p.stack.read();
    const int bytes = (min(int(p.m), kTokens) + kChannels) * kTileDepth;
    const auto weight_hint = uint64_t(hint ? cute::TMA::CacheHintSm90::EVICT_FIRST : cute::TMA::CacheHintSm90::EVICT_NORMAL);
    for (int step = work.first_step; step < work.first_step + work.steps; ++step) {
      pipeline.wait_until_released();
      if (cute::elect_one_sync()) {
        uint64_t* filled = pipeline.expect(bytes);
        cute::SM90_TMA_LOAD_3D::copy(&maps.b, filled, weight_hint, pipeline.tiles().b,
                                     step * kTileDepth, work.channel, p.b_matrix_stride ? matrix : 0);
        cute::SM90_TMA_LOAD_3D::copy(&maps.a, filled, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                     pipeline.tiles().a, step * kTileDepth, work.token, 0);
      }
      if (kBlockScaled) pipeline.load_scales(p, work.token, work.channel, matrix, step);
      pipeline.advance();
    }
  }

  __device__ static void load_terms(const MatmulParams& p, const Work& work, Terms& terms) {
    const int i = threadIdx.x, matrix = p.stack.read();
    const RowTerms token = i < kTokens ? row_terms(p, work.token + i) : RowTerms{};
    if (i < kChannels) {
      if (kMath == Math::kInt8) terms.channel_sum[i] = column_sum(p, work.channel + i, matrix);
      terms.channel[i] = column_terms(p, work.channel + i, matrix);
    }
    if (i < kTokens) terms.token[i] = token;
  }

  __device__ static void publish(const Sum (&totals)[kTokens / 2], Partials& partials) {
    const int lane = threadIdx.x % kWarpSize;
    const int channel = threadIdx.x / kWarpSize * 16 + lane / 4;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      partials[i / 4 * 8 + lane % 4 * 2 + i % 2][channel + i / 2 % 2 * 8] = totals[i];
    }
  }

  // A thread takes four channels. The tokens are dealt round the blocks, and then round threads.
  __device__ static void add_and_store(const MatmulParams& p, const Work& work, int splits,
                                       Partials& partials, const Terms& terms) {
    struct alignas(16) Quad {
      Sum sums[4];
    };
    constexpr int kQuads = kChannels / 4;
    const int channel = threadIdx.x % kQuads * 4;
    const int tokens = min(kTokens, int(p.m) - work.token);
#pragma unroll 2
    for (int token = work.rank + threadIdx.x / kQuads * splits; token < tokens;
         token += kConsumers / kQuads * splits) {
      const auto& own = reinterpret_cast<const Quad&>(partials[token][channel]);
      Quad parts[kMaxCluster] = {};
#pragma unroll
      for (int rank = 0; rank < kMaxCluster; ++rank) {
        if (rank < splits) parts[rank] = read_from_block(own, rank);
      }
      float out[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Sum sum = parts[0].sums[i];
#pragma unroll
        for (int rank = 1; rank < kMaxCluster; ++rank) sum += parts[rank].sums[i];
        const float value = kMath == Math::kInt8
                                ? remove_zero_point(sum, terms.token[token], terms.channel_sum[channel + i])
                                : sum;
        out[i] = finish(value, terms.token[token], terms.channel[channel + i]);
      }
      store_pair(p, work.token + token, work.channel + channel, {out[0], out[1]});
      store_pair(p, work.token + token, work.channel + channel + 2, {out[2], out[3]});
    }
  }
};

template <Math kMath, int kTokens, int kChannels>
__global__ void __launch_bounds__(Streaming<kMath, kTokens, kChannels>::kThreads)
    streaming_kernel(const __grid_constant__ OperandMaps maps, const MatmulParams p, const Plan plan) {
  using S = Streaming<kMath, kTokens, kChannels>;
  using Pipe = typename S::Pipe;
  extern __shared__ __align__(kSwizzleAlignment) uint8_t shared[];
  auto& partials = *reinterpret_cast<typename S::Partials*>(shared);
  auto& terms = *reinterpret_cast<typename S::Terms*>(shared + S::tile_bytes(plan.stages));
  Pipe pipeline(reinterpret_cast<typename Pipe::Tiles*>(shared),
                reinterpret_cast<typename Pipe::Control*>(&terms + 1), plan.stages, 1);
  const typename S::Work work(p, plan.cluster);
  const int warp = uniform_warp_index();
  const bool loads = warp == S::kConsumers / kWarpSize;

  if (warp == 0) pipeline.initialise(S::kConsumers / kWarpSize);
  if (loads && cute::elect_one_sync()) {
    cute::prefetch_tma_descriptor(&maps.a);
    cute::prefetch_tma_descriptor(&maps.b);
    // A prefetch is safe even while the previous kernel writes the weight, or its index: L2 stays
    // coherent, and any index is clamped.
    const int matrix = p.b_matrix_stride ? p.stack.read() : 0;
    for (int i = 0; i < min(plan.prefetch, work.steps); ++i) {
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&maps.b, (work.first_step + i) * kTileDepth, work.channel, matrix);
    }
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (!plan.late) let_next_kernel_start();

  if (loads) {
    S::load(p, maps, work, pipeline, plan.hint);
    let_next_kernel_start();
  } else {
    let_next_kernel_start();
    S::load_terms(p, work, terms);
    typename S::Sum totals[kTokens / 2];
    multiply<kMath, kTokens>(pipeline, work.steps, typename S::View{warp / 4}, totals);
    cutlass::arch::NamedBarrier::sync(S::kConsumers, 0);  // no warp still reads a stage
    S::publish(totals, partials);
  }
  share_with_cluster();
  if (!loads) S::add_and_store(p, work, plan.cluster, partials, terms);
  meet_cluster();
}

template <Math kMath, int kTokens, int kChannels>
Status run(const MatmulParams& p, const Plan& plan, const Queue& queue) {
  using S = Streaming<kMath, kTokens, kChannels>;
  OperandMaps maps;
  // Rows of a stage past the last token are left as they are, and give sums that nobody reads.
  JQ_TRY(map_operands(p, std::min<int64_t>(p.m, kTokens), kChannels, maps, plan.promo));
  const int64_t tiles = ceil_div<int64_t>(p.m, kTokens) * ceil_div<int64_t>(p.n, kChannels);
  const Grid grid = {tiles * plan.cluster, S::kThreads, S::shared_bytes(plan.stages), plan.cluster};
  JQ_REQUIRE(grid.shared_bytes <= queue.device.shared_bytes, "the plan has too many stages");
  return launch(streaming_kernel<kMath, kTokens, kChannels>, grid, queue, maps, p, plan);
}

template <Math kMath, int kChannels>
Status run_for_tokens(const MatmulParams& p, const Plan& plan, const Queue& queue) {
  switch (plan.m) {
    case 16: return run<kMath, 16, kChannels>(p, plan, queue);
    case 32: return run<kMath, 32, kChannels>(p, plan, queue);
    case 64: return run<kMath, 64, kChannels>(p, plan, queue);
    case 128: return run<kMath, 128, kChannels>(p, plan, queue);
    default: return invalid("the streaming kernel has m = 16, 32, 64 or 128");
  }
}

}  // namespace

Status run_streaming(const MatmulParams& p, const Plan& plan, const Queue& queue) {
  JQ_REQUIRE(plan.n == 64 || plan.n == 128, "the streaming kernel has n = 64 or 128");
  JQ_REQUIRE(plan.cluster >= 1 && plan.cluster <= kMaxCluster && plan.stages >= 1 &&
                 plan.stages <= kMaxStages,
             "the plan's cluster or stages is out of range");
  return with_math(math_of(p), [&](auto math) {
    return plan.n == 64 ? run_for_tokens<math(), 64>(p, plan, queue)
                        : run_for_tokens<math(), 128>(p, plan, queue);
  });
}

}  // namespace jq::cuda
