// The product for few rows, whose cost is the time to read the weight.
//
// The operands swap sides: output channels fill the tensor cores' 64 rows, and the few tokens are
// the narrow side. The blocks of a cluster split K so that every multiprocessor has work, and then
// add their sums, in a fixed order, through each other's shared memory.
#include <algorithm>

#include "cuda/cluster.cuh"
#include "cuda/matmul/epilogue.cuh"
#include "cuda/matmul/mainloop.cuh"
#include "cuda/matmul/sum_exchange.cuh"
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
  using Exchange = SumExchange<Sum, kTokens, kConsumers>;

  struct Control {
    typename Pipe::Control pipeline;
    alignas(16) RowTerms tokens[kTokens];
    Barrier sums_arrived;
  };

  // Shared memory holds the tiles, the control block, and the slots of the exchange.
  static int shared_bytes(const Plan& plan) {
    return plan.stages * sizeof(typename Pipe::Tiles) + sizeof(Control) + Exchange::bytes(plan.cluster);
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
    [[maybe_unused]] static constexpr bool kPairsSteps = kTokens == 128 && kChannels == 64 && !kBlockScaled;

    int warpgroup;

    __device__ const void* rows(const typename Pipe::Tiles& tiles) const {
      return tiles.b[warpgroup * kWarpgroupRows];
    }
    __device__ const void* columns(const typename Pipe::Tiles& tiles) const { return tiles.a; }

    __device__ auto factors(const typename Pipe::Scales& scales) const {
      float of_token[kTokens / 4];
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        of_token[i] = scales.a[column_of_sum(i / 2 * 4 + i % 2)];
      }
      const float of_channels = scales.b[warpgroup];
      return [=](int i) { return of_token[i / 4 * 2 + i % 2] * of_channels; };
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

  // What a thread needs for its two channels, which are eight apart.
  struct Channels {
    int first;
    ColumnTerms terms[2];
    int32_t sums[2];

    __device__ Channels(const MatmulParams& p, const Work& work)
        : first(work.channel + threadIdx.x / kWarpSize * kWarpRows + row_of_sum(0)) {
      const int matrix = p.stack.read();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        sums[i] = kMath == Math::kInt8 ? column_sum(p, first + 8 * i, matrix) : 0;
        terms[i] = column_terms(p, first + 8 * i, matrix);
      }
    }
  };

  template <class T>
  __device__ static void finish_and_store(const MatmulParams& p, const Work& work, const Exchange& exchange,
                                          const Channels& channels, const RowTerms* tokens) {
    T* const origin = p.out.row<T>(work.token) + channels.first;
    const int tokens_left = int(p.m) - work.token, channels_left = int(p.n) - channels.first;
    exchange.for_each_total([&](int group, const Sum (&sums)[4]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = column_of_sum(4 * group + i % 2), side = i / 2;
        const RowTerms row = tokens[token];
        const float sum = kMath == Math::kInt8 ? remove_zero_point(sums[i], row, channels.sums[side]) : sums[i];
        const T value = finish(sum, row, channels.terms[side]);
        if (token < tokens_left && 8 * side < channels_left) origin[token * p.out.stride + 8 * side] = value;
      }
    });
  }
};

template <Math kMath, int kTokens, int kChannels>
__global__ void __launch_bounds__(Streaming<kMath, kTokens, kChannels>::kThreads)
    streaming_kernel(const __grid_constant__ OperandMaps maps, const MatmulParams p, const Plan plan) {
  using S = Streaming<kMath, kTokens, kChannels>;
  extern __shared__ __align__(kSwizzleAlignment) uint8_t shared[];
  auto* tiles = reinterpret_cast<typename S::Pipe::Tiles*>(shared);
  auto& control = *reinterpret_cast<typename S::Control*>(tiles + plan.stages);
  STAMP(0);
  const typename S::Work work(p, plan.cluster);
  typename S::Pipe pipeline(tiles, control.pipeline, plan.stages, 1);
  const typename S::Exchange exchange(&control + 1, control.sums_arrived, plan.cluster, int(p.m) - work.token);
  const int warp = uniform_warp_index();

  if (warp == S::kConsumers / kWarpSize) {
    const int head_start = plan.prefetch == 99 ? min(plan.stages, work.steps) : 0;
    if (cute::elect_one_sync()) {
      cute::prefetch_tma_descriptor(&maps.b);
      cute::prefetch_tma_descriptor(&maps.a);
      exchange.initialise();
      pipeline.initialise(S::kConsumers / kWarpSize);
    }
    arrive_at_cluster();
    if (cute::elect_one_sync()) {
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
    wait_for_previous_kernel();
    if (!plan.late) let_next_kernel_start();
    S::load(p, maps, work, pipeline, head_start);
    let_next_kernel_start();
    wait_for_cluster();
    return;
  }

  let_next_kernel_start();
  meet_cluster();  // every block's barriers are ready
  STAMP(1);
  wait_for_previous_kernel();
  STAMP(2);
  const RowTerms token = threadIdx.x < kTokens ? row_terms(p, work.token + threadIdx.x) : RowTerms{};
  const typename S::Channels channels(p, work);
  if (threadIdx.x < kTokens) control.tokens[threadIdx.x] = token;
  cutlass::arch::NamedBarrier::sync(S::kConsumers, 0);

  typename S::Sum totals[kTokens / 2];
  multiply<kMath, kTokens>(pipeline, work.steps, typename S::View{warp / 4}, totals);
  STAMP(3);
  exchange.trade(totals);
  STAMP(4);
  switch (p.out.dtype) {
    case DType::kBfloat16: S::template finish_and_store<bfloat16>(p, work, exchange, channels, control.tokens); break;
    case DType::kFloat16: S::template finish_and_store<half>(p, work, exchange, channels, control.tokens); break;
    default: S::template finish_and_store<float>(p, work, exchange, channels, control.tokens);
  }
  STAMP(5);
}

template <Math kMath, int kTokens, int kChannels>
Status run(const MatmulParams& p, const Plan& plan, const Queue& queue) {
  using S = Streaming<kMath, kTokens, kChannels>;
  OperandMaps maps;
  // Rows of a stage past the last token are left as they are, and give sums that nobody reads.
  JQ_TRY(map_operands(p, std::min<int64_t>(p.m, kTokens), kChannels, maps, plan.promo));
  const int64_t tiles = ceil_div<int64_t>(p.m, kTokens) * ceil_div<int64_t>(p.n, kChannels);
  const Grid grid = {tiles * plan.cluster, S::kThreads, S::shared_bytes(plan), plan.cluster};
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
  JQ_REQUIRE(plan.cluster >= 1 && plan.cluster <= kMaxCluster && plan.stages >= 2,
             "the plan's cluster or stages is out of range");
  return with_math(math_of(p), [&](auto math) {
    return plan.n == 64 ? run_for_tokens<math(), 64>(p, plan, queue)
                        : run_for_tokens<math(), 128>(p, plan, queue);
  });
}

}  // namespace jq::cuda
