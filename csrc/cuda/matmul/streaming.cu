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

template <Math kMath, int kTokens, int kChannels>
struct Streaming {
  static constexpr bool kBlockScaled = kMath == Math::kFp8Block;
  static constexpr int kConsumers = kChannels / kWarpgroupRows * kWarpgroupSize;
  static constexpr int kThreads = kConsumers + kWarpSize;

  using Pipe = Pipeline<kTokens, kChannels, kBlockScaled>;
  using Sum = SumOf<kMath>;
  // Takes the place of the stages after the main loop. The padding spreads stores over the banks.
  using Partials = Sum[kTokens][kChannels + 4];

  struct alignas(16) Terms {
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
    return tile_bytes(stages) + sizeof(Terms) + sizeof(typename Pipe::Control);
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

  __device__ static void load_weight(const OperandMaps& maps, const Work& work, int step, int matrix,
                                     const Pipe& pipeline, int stage) {
    constexpr auto kReadOnce = uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST);
    cute::SM90_TMA_LOAD_3D::copy(&maps.b, pipeline.barrier(stage), kReadOnce, pipeline.tiles(stage).b,
                                 step * kTileDepth, work.channel, matrix);
  }

  // The weight tiles of the first `head_start` steps are already on their way.
  __device__ static void load(const MatmulParams& p, const OperandMaps& maps, const Work& work,
                              Pipe& pipeline, int head_start) {
    constexpr auto kShared = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    const int matrix = p.stack.read(), mapped_matrix = p.b_matrix_stride ? matrix : 0;
    const int bytes = (min(int(p.m), kTokens) + kChannels) * kTileDepth;
    const int end_step = work.first_step + work.steps;
#pragma unroll 1
    for (int step = work.first_step; step < end_step; ++step, pipeline.advance()) {
      pipeline.wait_until_released();
      if (cute::elect_one_sync()) {
        if (step >= work.first_step + head_start) load_weight(maps, work, step, mapped_matrix, pipeline, pipeline.stage());
        cute::SM90_TMA_LOAD_3D::copy(&maps.a, pipeline.barrier(), kShared, pipeline.tiles().a,
                                     step * kTileDepth, work.token, 0);
      }
      pipeline.load_scales(p, work.token, work.channel, matrix, step, work.first_step, end_step);
      pipeline.commit(bytes);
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
                                       const Partials& partials, const Terms& terms) {
    struct alignas(16) Quad {
      Sum sums[4];
    };
    constexpr int kQuads = kChannels / 4;
    constexpr int kInFlight = kTokens >= 128 ? 8 : kTokens >= 64 ? 4 : kTokens / 16;  // tokens
    const int channel = threadIdx.x % kQuads * 4;
    const int tokens = min(kTokens, int(p.m) - work.token), stride = kConsumers / kQuads * splits;
    ColumnTerms columns[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) columns[i] = terms.channel[channel + i];

#pragma unroll 1
    for (int first = work.rank + threadIdx.x / kQuads * splits; first < tokens; first += kInFlight * stride) {
      Quad totals[kInFlight] = {};
#pragma unroll 2
      for (int rank = 0; rank < splits; ++rank) {
#pragma unroll
        for (int t = 0; t < kInFlight; ++t) {
          const int token = first + t * stride;
          const Quad part = token < tokens ? read_from_block(reinterpret_cast<const Quad&>(partials[token][channel]), rank) : Quad{};
#pragma unroll
          for (int i = 0; i < 4; ++i) totals[t].sums[i] += part.sums[i];
        }
      }
#pragma unroll
      for (int t = 0; t < kInFlight; ++t) {
        const int token = first + t * stride;
        if (token >= tokens) break;
        const RowTerms row = terms.token[token];
        float out[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Sum sum = totals[t].sums[i];
          out[i] = finish(kMath == Math::kInt8 ? remove_zero_point(sum, row, terms.channel_sum[channel + i]) : sum, row, columns[i]);
        }
        store_quad(p, work.token + token, work.channel + channel, {out[0], out[1], out[2], out[3]});
      }
    }
  }
};

template <Math kMath, int kTokens, int kChannels>
__global__ void __launch_bounds__(Streaming<kMath, kTokens, kChannels>::kThreads)
    streaming_kernel(const __grid_constant__ OperandMaps maps, const __grid_constant__ MatmulParams p, const Plan plan) {
  using S = Streaming<kMath, kTokens, kChannels>;
  using Pipe = typename S::Pipe;
  extern __shared__ __align__(kSwizzleAlignment) uint8_t shared[];
  auto& partials = *reinterpret_cast<typename S::Partials*>(shared);
  auto& terms = *reinterpret_cast<typename S::Terms*>(shared + S::tile_bytes(plan.stages));
  Pipe pipeline(reinterpret_cast<typename Pipe::Tiles*>(shared),
                *reinterpret_cast<typename Pipe::Control*>(&terms + 1), plan.stages, 1);
  STAMP(0);
  const typename S::Work work(p, plan.cluster);
  const int warp = uniform_warp_index();

  if (warp == S::kConsumers / kWarpSize) {
    const int head_start = plan.prefetch == 99 ? min(plan.stages, work.steps) : 0;
    if (cute::elect_one_sync()) {
      cute::prefetch_tma_descriptor(&maps.b);
      cute::prefetch_tma_descriptor(&maps.a);
      pipeline.initialise(S::kConsumers / kWarpSize);
      const int matrix = p.b_matrix_stride ? p.stack.read() : 0;
#pragma unroll 1
      for (int i = 0; i < head_start; ++i) S::load_weight(maps, work, work.first_step + i, matrix, pipeline, i);
      if (plan.prefetch != 99) {
#pragma unroll 1
        for (int i = 0; i < min(plan.prefetch, work.steps); ++i) {
          cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&maps.b, (work.first_step + i) * kTileDepth, work.channel, matrix);
        }
      }
    }
    __syncwarp();
    cutlass::arch::NamedBarrier::arrive(S::kThreads, 1);
    wait_for_previous_kernel();
    if (!plan.late) let_next_kernel_start();
    S::load(p, maps, work, pipeline, head_start);
    let_next_kernel_start();
  } else {
    let_next_kernel_start();
    cutlass::arch::NamedBarrier::sync(S::kThreads, 1);
    wait_for_previous_kernel();
    STAMP(1);
    S::load_terms(p, work, terms);
    STAMP(2);
    typename S::Sum totals[kTokens / 2];
    multiply<kMath, kTokens>(pipeline, work.steps, typename S::View{warp / 4}, totals);
    STAMP(3);
    cutlass::arch::NamedBarrier::sync(S::kConsumers, 0);  // no warp still reads a stage
    S::publish(totals, partials);
  }
  share_with_cluster();
  STAMP(4);
  if (warp < S::kConsumers / kWarpSize) S::add_and_store(p, work, plan.cluster, partials, terms);
  STAMP(5);
  meet_cluster();
  STAMP(6);
}

template <Math kMath, int kTokens, int kChannels>
Status run(const MatmulParams& p, const Plan& plan, const Queue& queue) {
  using S = Streaming<kMath, kTokens, kChannels>;
  OperandMaps maps;
  // Rows of a stage past the last token are left as they are, and give sums that nobody reads.
  JQ_TRY(map_operands(p, std::min<int64_t>(p.m, kTokens), kChannels, maps, plan.promo));
  const int64_t tiles = ceil_div<int64_t>(p.m, kTokens) * ceil_div<int64_t>(p.n, kChannels);
  const Grid grid = {tiles * plan.cluster, S::kThreads, S::shared_bytes(plan.stages), plan.cluster};
  JQ_REQUIRE(plan.stages <= S::Pipe::kMaxStages && grid.shared_bytes <= queue.device.shared_bytes, "the plan has too many stages");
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
  JQ_REQUIRE(plan.cluster >= 1 && plan.cluster <= kMaxCluster && plan.stages >= 1,
             "the plan's cluster or stages is out of range");
  return with_math(math_of(p), [&](auto math) {
    return plan.n == 64 ? run_for_tokens<math(), 64>(p, plan, queue)
                        : run_for_tokens<math(), 128>(p, plan, queue);
  });
}

}  // namespace jq::cuda
