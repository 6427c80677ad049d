// The product on Hopper. A block stays on its multiprocessor and works through tiles of the output,
// with each warp in one role:
//
//   one or two warpgroups   multiply, apply the scales, and leave the tile in shared memory
//   one warp                loads the operands by TMA, and runs ahead into the next tile
//   one warp                loads the block scales, if there are any
//   the other two or three  store the previous tile, and fetch this one's scales and biases
//
// Nothing is left to overlap with a block's last tile, so the multiplying warps store that one.
// Every cycle of that shows, so aligned bfloat16 has a path of its own, with no branches.
// A block that quantises its rows has further warps, which help with that and then leave.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/cluster.cuh"
#include "cuda/matmul/few_rows.cuh"
#include "cuda/matmul/loader.cuh"
#include "cuda/matmul/mainloop.cuh"
#include "cuda/matmul/output_stage.cuh"
#include "cuda/matmul/split_k.cuh"
#include "cuda/matmul/tile_scales.cuh"
#include "cuda/matmul/tiles.h"

namespace jq::cuda {

// Shared memory holds the kernel's `Control`, and then the stages. Offsets count from those.
struct SharedLayout {
  int stages;
  int inbox, output;
  bool overlaid;  // those two lie over the stages, which serves a block that has only one tile
  int codes;      // that the block has made itself
};

template <class Product>
struct HopperArguments {
  OperandMaps<Product::kParts> maps;
  SchedulerOf<Product> scheduler;
  SharedLayout shared;
  RowShares shares;
  int head_start;
  bool usual_output;  // bfloat16 in whole units of 16 bytes, with no zero points
  Release release;
  Product product;
};

template <Math kMath, class Tiling, class Product>
class HopperBlock {
 public:
  static constexpr bool kBlockScaled = kMath == Math::kFp8Block;
  static constexpr int kThreads =
      kQuantizes<Product> ? (kQuantizingWarps + 1) * kWarpSize : Tiling::kThreads + kWarpgroupSize;
  static constexpr int kResidents = TileShape{Tiling::kM, Tiling::kN}.residents();

  using Pipe = Pipeline<Tiling::kM, Tiling::kN>;
  using Ring = ScaleRingOf<Tiling, Product>;

  struct alignas(kSwizzleAlignment) Control {
    typename Pipe::Barriers pipeline;
    Barrier ready;   // the scales of the tile in hand are there, and the output stage is free
    Barrier staged;  // the output stage holds a tile
    ScaleTurns::Barriers turns;
    SplitBarriers split;
    Destination last_destination;
    TileScales<kMath, Tiling> scales;
    std::conditional_t<kBlockScaled, Ring, char> block_scales;
    typename FewRowQuantizer<kMath>::Maxima maxima;
  };

  __device__ HopperBlock(const HopperArguments<Product>& arguments, uint8_t* memory)
      : arguments_(arguments),
        scheduler_(arguments.scheduler),
        product_(arguments.product),
        control_(*reinterpret_cast<Control*>(memory)),
        stages_(memory + sizeof(Control)),
        pipeline_(reinterpret_cast<typename Pipe::Stage*>(stages_), control_.pipeline,
                  arguments.shared.stages, scheduler_.sharers()),
        warp_(uniform_warp_index()) {}

  __device__ __forceinline__ void run() {
    initialise();
    if (kIsRagged<Product> && !has_work()) return;
    const Loader<Tiling, Product> loader = {product_, scheduler_, pipeline_};
    if (kQuantizes<Product> && warp_ != kLoadingWarp) {
      quantize();
      if (warp_ >= kFirstStoringWarp + kStoringWarps) return;
    }
    if (warp_ < Tiling::kWarps) {
      if (kTradesRegisters) cutlass::arch::warpgroup_reg_alloc<kMultiplierRegisters>();
      begin_kernel(arguments_.release);
      multiply();
    } else {
      if (kTradesRegisters) cutlass::arch::warpgroup_reg_dealloc<kHelperRegisters>();
      if (warp_ == kLoadingWarp) {
        loader.load_operands(arguments_.maps, arguments_.head_start, arguments_.release);
      } else {
        begin_kernel(arguments_.release);
        if (warp_ >= kFirstStoringWarp) {
          store();
        } else if constexpr (kBlockScaled) {
          loader.load_block_scales(control_.block_scales, ScaleTurns(control_.turns));
        }
      }
    }
  }

 private:
  static constexpr int kLoadingWarp = Tiling::kWarps, kLoadingWarps = 1 + kBlockScaled;
  static constexpr int kFirstStoringWarp = kLoadingWarp + kLoadingWarps;
  static constexpr int kStoringWarps = 4 - kLoadingWarps;

  // Three warpgroups start with 168 registers each. The activation needs many, as do scales for
  // every column, and 208 columns of promoted fp8 can spare few.
  static constexpr bool kTradesRegisters = Tiling::kWarps == 8 && Tiling::kWidth > 64;
  static constexpr int kHelperRegisters =
      Product::kParts > 1 || (kBlockScaled && kIsSegmented<Product>) ? 72
      : Tiling::kWidth == 208 && kMath == Math::kFp8                 ? 40
                                                                     : 56;
  static constexpr int kMultiplierRegisters =
      kTradesRegisters ? (3 * 168 - kHelperRegisters) / 2 : 65536 / (kThreads * kResidents);

  // With a second way out, ptxas gives these tiles a main loop that is a few percent slower.
  static constexpr bool kNeedsOneWayOut = kBlockScaled && !kIsRagged<Product> &&
                                          !Tiling::kSwapped && Tiling::kN >= 160 &&
                                          Tiling::kN <= 192;
  // Two parts must first be joined, and a segmented product is too long for one tile to matter.
  static constexpr bool kPassesThrough =
      Product::kParts == 1 && !kIsSegmented<Product> && !kNeedsOneWayOut;

  __device__ bool splits_k() const { return Tiling::kSwapped && scheduler_.splits() > 1; }

  __device__ SplitK<SumOf<kMath>, Tiling> split_k() const {
    return {scheduler_, arguments_.shares, stages_ + arguments_.shared.inbox, control_.split};
  }

  __device__ OutputStage<Tiling> output() const {
    return {stages_ + arguments_.shared.output, product_.parts[0].out.dtype};
  }

  __device__ static void meet_multipliers() { meet<Tiling::kThreads>(kMultipliers); }

  __device__ __forceinline__ void initialise() {
    if (cute::elect_one_sync()) {
      if (warp_ < kMaxStages) pipeline_.initialise(warp_, Tiling::kWarps);
      if (warp_ == kLoadingWarp) {
        for (const CUtensorMap& map : arguments_.maps.b) cute::prefetch_tma_descriptor(&map);
        if (!kQuantizes<Product>) cute::prefetch_tma_descriptor(&arguments_.maps.a);
      } else if (warp_ == kLoadingWarp + 1) {
        control_.ready.init(kStoringWarps * kWarpSize);
        control_.staged.init(Tiling::kThreads);
      } else if (warp_ == kLoadingWarp + 2 && splits_k()) {
        split_k().initialise();
      } else if (warp_ == kLoadingWarp + 3 && kBlockScaled) {
        control_.turns.initialise(Tiling::kThreads);
      }
    }
    cutlass::arch::fence_barrier_init();
    __syncthreads();
    if (scheduler_.sharers() > 1 || splits_k()) meet_cluster();
  }

  // The host launches blocks for the most tiles that a ragged product can have. A head start is
  // given only when the schedule is already written.
  __device__ __forceinline__ bool has_work() const {
    if (!arguments_.head_start) begin_kernel(arguments_.release);
    if (scheduler_.has(scheduler_.first())) return true;
    begin_kernel(arguments_.release);
    return false;
  }

  __device__ uint8_t* own_codes() const { return stages_ + arguments_.shared.codes; }

  __device__ __forceinline__ void quantize() const {
    const int warp = warp_ - (warp_ > kLoadingWarp);
    const FewRowQuantizer<kMath> quantizer(product_.parts[0], scheduler_.first_step(),
                                           scheduler_.steps(), own_codes(), warp);
    begin_kernel(arguments_.release);
    quantizer.run(control_.maxima);
  }

  // In batches, because the sums keep their registers until the last has been read.
  template <int kBegin = 0, class Visit>
  __device__ __forceinline__ void for_each_batch_of_results(
      const SumOf<kMath> (&sums)[Tiling::kSums], int warp, bool has_zero_points,
      Visit visit) const {
    constexpr int kLeft = Tiling::kSums - kBegin, kCount = kLeft <= 40 ? kLeft : 32;
    float values[kCount];
    control_.scales.apply(sums, kBegin, Tiling::first_place(warp), has_zero_points, values);
    visit(values, kBegin);
    if constexpr (kCount < kLeft) {
      for_each_batch_of_results<kBegin + kCount>(sums, warp, has_zero_points, visit);
    }
  }

  __device__ __forceinline__ void multiply() {
    const int warp = uniform_warp_index();
    const Ring* block_scales = nullptr;
    if constexpr (kBlockScaled) block_scales = &control_.block_scales;
    MainLoop<kMath, Tiling, Ring, kMultiplierRegisters, kQuantizes<Product>> main_loop(
        pipeline_, block_scales, ScaleTurns(control_.turns),
        {tile_address(own_codes()), uint32_t(product_.parts[0].m)}, warp);
    uint32_t phase = 0;
#pragma unroll 1
    for (int index = scheduler_.first(), next = scheduler_.next(index);;
         index = next, next = scheduler_.next(next)) {
      SumOf<kMath> sums[Tiling::kSums];
      main_loop.run(scheduler_.steps_of(index), sums);
      if (splits_k()) {
        if (arguments_.shared.overlaid) split_k().wait_for_stages();
        split_k().reduce(sums);
      } else if (arguments_.shared.overlaid) {
        meet_multipliers();
      }
      control_.ready.wait(phase);
      if (kPassesThrough && arguments_.usual_output && !scheduler_.has(next)) {
        const Destination last = control_.last_destination;
        return for_each_batch_of_results(sums, warp, false, [&](const auto& values, int begin) {
          output().pass_through(values, begin, warp, last);
        });
      }
      for_each_batch_of_results(
          sums, warp, product_.parts[0].a_zero_point.data != nullptr,
          [&](const auto& values, int begin) { output().fill(values, begin, warp); });
      if (!scheduler_.has(next)) break;
      arrive(control_.staged);
      phase ^= 1;
    }
    const Destination last = control_.last_destination;
    meet_multipliers();
    output().template drain<Tiling::kWarps>(product_, last, warp);
  }

  __device__ __forceinline__ void store() {
    const int layer = product_.parts[0].stack.read();
    int thread = threadIdx.x - kFirstStoringWarp * kWarpSize;
    const auto destination = [&](Tile tile) {
      return Destination::of(tile, output_of(product_, tile.expert), Tiling::kN);
    };
    uint32_t phase = 1;
#pragma unroll 1
    for (int index = scheduler_.first(), staged = -1; scheduler_.has(index);
         staged = index, index = scheduler_.next(index), phase ^= 1) {
      asm volatile("" : "+r"(thread));  // there are no registers to keep addresses between tiles
      Tile tile = scheduler_.tile(index);
      if (splits_k()) tile.rows = arguments_.shares.share_of(tile.rows, scheduler_.split());
      if (thread == 0 && !scheduler_.has(scheduler_.next(index))) {
        control_.last_destination = destination(tile);
      }
      control_.scales.template load<kStoringWarps * kWarpSize>(
          product_, tile, layer, thread, [&] { control_.staged.wait(phase); });
      if (staged >= 0) {
        output().template drain<kStoringWarps>(product_, destination(scheduler_.tile(staged)),
                                               thread / kWarpSize);
      }
      arrive(control_.ready);
    }
  }

  const HopperArguments<Product>& arguments_;
  const SchedulerOf<Product>& scheduler_;
  const Product& product_;
  Control& control_;
  uint8_t* stages_;
  Pipe pipeline_;
  const int warp_;
};

template <Math kMath, class Tiling, class Product>
__global__ void __launch_bounds__(HopperBlock<kMath, Tiling, Product>::kThreads,
                                  HopperBlock<kMath, Tiling, Product>::kResidents)
    hopper_kernel(const __grid_constant__ HopperArguments<Product> arguments) {
  extern __shared__ __align__(kSwizzleAlignment) uint8_t memory[];
  HopperBlock<kMath, Tiling, Product>(arguments, memory).run();
}

}  // namespace jq::cuda
