// A layer of experts, as seven kernels:
//
//   quantise   each token, once
//   route      ranks each slot within its expert, and writes both products' schedules
//   gather     copies each token's codes to its slots' rows, which lie sorted by expert
//   gate, up   a ragged product, with the activation
//   quantise   its result
//   down       a ragged product
//   combine    adds each token's weighted rows, in the order of its slots
//
// A single token needs no gather: it is routed first, and quantised into each of its rows.
//
// The order of an expert's rows varies from run to run, but no row's result depends on its place.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/chunk.cuh"
#include "cuda/cluster.cuh"
#include "cuda/launch.cuh"
#include "cuda/matmul/dispatch.h"
#include "cuda/matmul/write_schedule.cuh"

namespace jq::cuda {
namespace {

constexpr int kInFlight = 8;  // loads of each thread
constexpr int kFewThreads = 128, kManyThreads = 1024;
constexpr int kClusterSlots = 10 << 10;  // below this, one block is as fast
constexpr int kGatherWarps = 4, kCombineThreads = 128;

// Calls `visit(slot, expert)` for this block's share of the slots.
template <int kThreads, class Visit>
__device__ __forceinline__ void for_each_slot(const MoeParams& p, Visit visit) {
  const int64_t share = ceil_div<unsigned>(p.down.m, gridDim.x), begin = blockIdx.x * share;
  const int64_t end = min(begin + share, p.down.m);
  for (int64_t first = begin + threadIdx.x; first < end; first += kInFlight * kThreads) {
    int experts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      experts[i] = p.expert_of(min(first + i * kThreads, end - 1));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads >= end) break;
      visit(first + i * kThreads, experts[i]);
    }
  }
}

// One block or one cluster, with a counter for each expert in shared memory. It needs nothing from
// the quantiser before it. Its first block waits at the end, which keeps the kernels in order.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    route(const __grid_constant__ MoeParams p, const Schedule gate_up, const Schedule down) {
  extern __shared__ int counters[];
  release_next_kernel();
  for (int expert = threadIdx.x; expert < p.experts; expert += kThreads) counters[expert] = 0;
  __syncthreads();
  for_each_slot<kThreads>(p, [&](int64_t slot, int expert) {
    p.slot_rows[slot] = expert < 0 ? -1 : atomicAdd(&counters[expert], 1);
  });
  __syncthreads();

  int* sizes = counters;
#if __CUDA_ARCH__ >= 900
  if (gridDim.x > 1) {
    // The first block needs the whole sizes. The others' ranks follow those of the blocks before.
    sizes += p.experts;
    const int blocks = blockIdx.x == 0 ? gridDim.x : blockIdx.x;
    share_with_cluster();
    for (int expert = threadIdx.x; expert < p.experts; expert += kThreads) {
      int size = 0;
#pragma unroll
      for (int block = 0; block < kMaxCluster; ++block) {
        if (block < blocks) size += in_block(counters[expert], block);
      }
      sizes[expert] = size;
    }
    __syncthreads();
    meet_cluster();
    if (blockIdx.x > 0) {
      return for_each_slot<kThreads>(p, [&](int64_t slot, int expert) {
        if (expert >= 0) atomicAdd(&p.slot_rows[slot], sizes[expert]);
      });
    }
  }
#endif

  ScheduleWriter<kThreads> first(gate_up), second(down);
  for_each_group<kThreads>(
      p.experts, p.down.m, [&](int expert) { return sizes[expert]; },
      [&](Group group) {
        if (group.expert < p.experts) p.group_starts[group.expert] = group.first_row;
        first.add(group);
        second.add(group);
      });
  first.finish();
  second.finish();
  wait_for_previous_kernel();
}

// One warp, with a lane for each slot of a single token. Each slot is a tile of one row.
__global__ void route_token(const __grid_constant__ MoeParams p, const Schedule gate_up,
                            const Schedule down) {
  begin_kernel(Release::kAfterWait);
  const int slot = threadIdx.x, expert = slot < p.top_k ? p.expert_of(slot) : -1;
  int row = 0, rows = 0;
  for (int other = 0; other < p.top_k; ++other) {
    const int theirs = __shfl_sync(kAllLanes, expert, other);
    rows += theirs >= 0;
    row += theirs >= 0 && (theirs < expert || (theirs == expert && other < slot));
  }
  if (slot < p.top_k) p.slot_rows[slot] = expert < 0 ? -1 : row;
  if (expert >= 0) gate_up.bands[row] = down.bands[row] = {expert, row, row + 1, row};
  if (slot == 0) *gate_up.count = *down.count = rows;
}

// A warp for each slot. It also turns the slot's rank into its row.
__global__ void __launch_bounds__(kGatherWarps* kWarpSize)
    gather(const __grid_constant__ MoeParams p) {
  const QuantizeParams& from = p.quantize_tokens;
  const MatmulParams& to = p.gate_up.gate;
  const unsigned slot = blockIdx.x * kGatherWarps + threadIdx.y;
  const int lane = threadIdx.x, token = slot / p.top_k;
  const int expert = slot < to.m ? p.expert_of(slot) : -1;
  begin_kernel(Release::kAfterWait);
  if (expert < 0) return;
  const int row = p.group_starts[expert] + p.slot_rows[slot];

  const auto* source = reinterpret_cast<const uint4*>(from.codes.row<uint8_t>(token));
  auto* target = reinterpret_cast<uint4*>(to.a.row<uint8_t>(row));
  const int units = ceil_div<int>(to.k, sizeof(uint4));
  const int64_t group = from.grouping.first_group_of_row(token);
  const int groups = from.grouping.groups_across;
  const float scale = lane < groups ? from.scale[group + lane] : 0;
  for (int first = lane; first < units; first += kInFlight * kWarpSize) {
    uint4 codes[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWarpSize < units) codes[i] = source[first + i * kWarpSize];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWarpSize < units) target[first + i * kWarpSize] = codes[i];
    }
  }
  for (int i = lane; i < groups; i += kWarpSize) {
    const_cast<float*>(to.a_scale.at(row))[i] = i == lane ? scale : from.scale[group + i];
  }
  __syncwarp();
  if (lane > 0) return;
  if (from.zero_point) *const_cast<int32_t*>(to.a_zero_point.at(row)) = from.zero_point[group];
  p.slot_rows[slot] = row;
}

// A thread for each chunk of the result. Only the terms come from the previous kernel.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kCombineThreads)
    combine(const __grid_constant__ MoeParams p, const unsigned blocks_across,
            const Release release) {
  const int64_t token = blockIdx.x / blocks_across;
  const int column = (blockIdx.x % blocks_across * kCombineThreads + threadIdx.x) * kChunk;
  const Window<kAligned> window = {column, 0, int(p.down.n)};

  Floats sum = {};
  for (int first = 0; first < p.top_k; first += kInFlight) {
    const int64_t slot = token * p.top_k + first;
    int rows[kInFlight];
    float weights[kInFlight] = {};
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      rows[j] = first + j < p.top_k ? p.slot_rows[slot + j] : -1;
      if (first + j < p.top_k) weights[j] = load_float(p.expert_weights, slot + j);
    }
    begin_kernel(release);
    Chunk<T> terms[kInFlight] = {};
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (rows[j] >= 0) terms[j] = window.load(p.down.out.row<T>(rows[j]));
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (rows[j] < 0) continue;  // whose weight may be NaN
      const Floats term = widen(terms[j]);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sum[i] = fmaf(weights[j], term[i], sum[i]);
    }
  }
  if (p.out.dtype == DType::kFloat32)
    return window.store(p.out.row<float>(token), round_to<float>(sum));
  window.store(p.out.row<T>(token), round_to<T>(sum));
}

Status run_combine(const MoeParams& p, const Queue& queue) {
  const int64_t blocks_across = ceil_div<int64_t>(p.down.n, kCombineThreads * kChunk);
  const bool aligned =
      p.down.n % kChunk == 0 && p.out.rows_aligned(16) && p.down.out.rows_aligned(16);
  return with_float_type(p.down.out.dtype, [&]<class T>(T) {
    return launch(aligned ? combine<T, true> : combine<T, false>,
                  {p.tokens * blocks_across, kCombineThreads}, queue, p, unsigned(blocks_across),
                  queue.release);
  });
}

QuantizeParams into_every_slot(const MoeParams& p) {
  const MatmulParams& to = p.gate_up.gate;
  QuantizeParams q = p.quantize_tokens;
  q.rows = q.grouping.matrix_rows = q.grouping.groups_down = to.m;
  q.grouping.count *= to.m;
  q.x.stride = 0;
  q.codes = to.a;
  q.scale = const_cast<float*>(to.a_scale.data);
  q.zero_point = const_cast<int32_t*>(to.a_zero_point.data);
  return q;
}

// Writes the schedules, and the first product's `a`.
Status sort_tokens(const MoeParams& p, const Schedule& gate_up, const Schedule& down,
                   const CudaBackend& steps, const Queue& queue) {
  if (p.tokens == 1 && p.top_k <= std::min(kWarpSize, p.experts)) {
    JQ_TRY(launch(route_token, {1, kWarpSize}, queue, p, gate_up, down));
    return steps.run(into_every_slot(p));
  }
  const int64_t slots = p.down.m, counter_bytes = int64_t{p.experts} * sizeof(int);
  JQ_REQUIRE(counter_bytes <= queue.device.shared_bytes, "there are too many experts for this GPU");
  const bool few = slots <= kFewThreads * kInFlight && p.experts <= 2 * kFewThreads;
  const bool in_cluster = slots >= kClusterSlots && queue.device.hopper() &&
                          queue.device.clusters[kMaxCluster] > 0 &&
                          2 * counter_bytes <= queue.device.shared_bytes;
  const int blocks = in_cluster ? kMaxCluster : 1;
  const Grid grid = {blocks, unsigned(few ? kFewThreads : kManyThreads),
                     int(counter_bytes) * (in_cluster ? 2 : 1), blocks};
  JQ_TRY(steps.run(p.quantize_tokens));
  JQ_TRY(launch(few ? route<kFewThreads> : route<kManyThreads>, grid, queue, p, gate_up, down));
  return launch(gather, {ceil_div<int64_t>(slots, kGatherWarps), dim3(kWarpSize, kGatherWarps)},
                queue, p);
}

// `steps` is the back end for every kernel but the last.
template <class Dense>
Status run_layer(const MoeParams& p, const Dense& first_product, std::string_view forced_plan,
                 const CudaBackend& steps, const Queue& queue) {
  Ragged<Dense> gate_up = {first_product, p.experts, Schedule::in(p.schedules[0])};
  Ragged<PlainProduct> down = {{{p.down}}, p.experts, Schedule::in(p.schedules[1])};
  for (MatmulParams& part : gate_up.parts) part.b_is_ready = true;
  down.parts[0].b_is_ready = true;
  MatmulPlan gate_up_plan, down_plan;
  JQ_TRY(plan_product(gate_up, forced_plan, queue.device, gate_up_plan));
  JQ_TRY(plan_product(down, forced_plan, queue.device, down_plan));

  const Queue inner = queue.before_our_kernel();
  JQ_TRY(sort_tokens(p, gate_up.schedule, down.schedule, steps, inner));
  JQ_TRY(run_product(gate_up, gate_up_plan, inner));
  if (p.activate.rows > 0) JQ_TRY(steps.run(p.activate));
  // The second product's weights and schedule are ready, so it may load beside the first.
  JQ_TRY(CudaBackend(queue.stream, Release::kAtStart).run(p.quantize_hidden));
  JQ_TRY(run_product(down, down_plan, inner));
  return run_combine(p, queue);
}

}  // namespace

Status CudaBackend::moe(const MoeParams& p, std::string_view plan) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, release_));
  const auto& [gate, up, activation] = p.gate_up;
  return p.activate.rows > 0
             ? run_layer(p, PlainProduct{{gate}}, plan, before_our_kernel(), queue)
             : run_layer(p, GatedProduct{{gate, up}, activation}, plan, before_our_kernel(), queue);
}

}  // namespace jq::cuda
