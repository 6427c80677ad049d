// The warps that fill a block's pipeline: one with the operands, and one with their block scales.
#pragma once

#include "cuda/matmul/pipeline.cuh"
#include "cuda/matmul/run_scale_ring.cuh"
#include "cuda/matmul/scale_turns.cuh"
#include "cuda/matmul/tensor_map.h"

namespace jq::cuda {

template <int kParts>
struct OperandMaps {
  CUtensorMap a, b[kParts];
  int step_bytes;  // of one box of each
};

// Loads an operand's box for one step. Two blocks that share it take turns to load it for both.
__device__ __forceinline__ void load_box(const CUtensorMap& map, bool shared, uint64_t* barrier,
                                         cute::TMA::CacheHintSm90 hint, void* target, int step,
                                         int row, int matrix) {
  const int k = step * kTileDepth, rank = cute::block_rank_in_cluster();
  if (!shared) {
    cute::SM90_TMA_LOAD_3D::copy(&map, barrier, uint64_t(hint), target, k, row, matrix);
  } else if ((step ^ rank) % 2 == 0) {
    cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, barrier, 0b11 << (rank & ~1), uint64_t(hint),
                                           target, k, row, matrix);
  }
}

template <class Tiling, class Product>
struct Loader {
  using Pipe = Pipeline<Tiling::kM, Tiling::kN>;
  using Ring = ScaleRingOf<Tiling, Product>;
  using Maps = OperandMaps<Product::kParts>;

  const Product& product;
  const SchedulerOf<Product>& scheduler;
  Pipe& pipeline;

  // The weight's first `head_start` steps are loaded without waiting for the previous kernel.
  __device__ void load_operands(const Maps& maps, int head_start, Release release) const {
    if (!cute::elect_one_sync()) return;
    // With few rows this thread's instructions set the pace, so the usual case has its own loop.
    if (kQuantizes<Product> || scheduler.sharers() == 1)
      return load_tiles<false>(maps, head_start, release);
    load_tiles<true>(maps, head_start, release);
    pipeline.wait_for_sharers();
  }

  // Each batch is fetched while the two before it are in the ring.
  __device__ void load_block_scales(Ring& ring, ScaleTurns turns) const {
    const int layer = product.parts[0].stack.read();
    int first = scheduler.first_step(), end = first + scheduler.steps();
#pragma unroll 1
    for (int index = scheduler.first(); scheduler.has(index); index = scheduler.next(index)) {
      const Tile tile = scheduler.tile(index);
      scheduler.narrow(index, first, end);
#pragma unroll 1
      for (int step = first; step < end; step += ring.kBatch) {
        typename Ring::Batch batch;
        batch.fetch(product, tile, layer, step, end);
        turns.wait_until_released();
        batch.store(ring, turns.half());
        turns.hand_over();
      }
    }
  }

 private:
  template <bool kPaired>
  __device__ __forceinline__ void load_tiles(const Maps& maps, int head_start,
                                             Release release) const {
    using enum cute::TMA::CacheHintSm90;
    // With few rows, the blocks of a dense product all read a tile of the weight at about the same
    // time. Those of a ragged one drift apart, so there it must stay in L2 for any other reader.
    const bool few_rows = int(product.parts[0].m) <= 512 && kKindOf<Product> == ProductKind::kDense;
    const auto usual_hint = few_rows ? EVICT_FIRST : EVICT_NORMAL;
    const bool shares_a = kPaired && scheduler.shares_a(), shares_b = kPaired && !shares_a;
    int first = scheduler.first_step(), end = first + scheduler.steps();
    Tile tile = scheduler.tile(scheduler.first());
    // Keeps the compiler from putting these off until after the wait.
    asm volatile("" ::"r"(first), "r"(end), "r"(tile.rows.origin), "r"(tile.columns.origin));

    if (!head_start) begin_kernel(release);
    const int layer = product.parts[0].stack.read();
    const auto load_weight = [&](const Pipe& at, int step) {
      const auto weight_hint = kIsRagged<Product> && tile.sole_reader ? EVICT_FIRST : usual_hint;
#pragma unroll
      for (int part = 0; part < Product::kParts; ++part) {
        load_box(maps.b[part], shares_b, at.filled_word(), weight_hint,
                 at.stage().b[part * Tiling::kPartColumns], step, tile.columns.origin,
                 MatrixChoice{layer, tile.expert}.in_weight(product, part));
      }
    };
    const auto finish_step = [&](int step) {
      if constexpr (!kQuantizes<Product>) {
        load_box(maps.a, shares_a, pipeline.filled_word(), EVICT_NORMAL, pipeline.stage().a, step,
                 tile.rows.origin, 0);
      }
      pipeline.filled().arrive_and_expect_tx(maps.step_bytes);
      pipeline.advance();
    };

    int step = first;
    if (head_start) {
      Pipe ahead = pipeline;
#pragma unroll 1
      for (int i = 0; i < head_start; ++i, ahead.advance()) load_weight(ahead, first + i);
      begin_kernel(release);
#pragma unroll 1
      for (; step < first + head_start; ++step) finish_step(step);
    }
#pragma unroll 1
    for (int index = scheduler.first();; tile = scheduler.tile(index), step = first) {
      scheduler.narrow(index, step, end);
#pragma unroll 1
      for (; step < end; ++step) {
        pipeline.wait_until_released();
        load_weight(pipeline, step);
        finish_step(step);
      }
      index = scheduler.next(index);
      if (!scheduler.has(index)) break;
    }
  }
};

}  // namespace jq::cuda
