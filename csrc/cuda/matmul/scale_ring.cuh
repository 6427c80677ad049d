// The block scales of the steps in flight, in shared memory.
#pragma once

#include "cuda/matmul/scheduler.cuh"
#include "cuda/matmul/warp_tiling.cuh"

namespace jq::cuda {

// `source[row * stride]`, or 0 from row `rows` on. Written out, it needs no branch and no register
// for an address.
__device__ __forceinline__ float load_scale(const float* source, uint32_t stride, uint32_t row,
                                            int rows) {
  float scale;
  asm volatile(
      "{ .reg .pred inside; .reg .b64 address; setp.lt.s32 inside, %1, %2; mov.f32 %0, "
      "0f00000000;\n"
      "mad.wide.u32 address, %3, %4, %5; @inside ld.global.f32 %0, [address]; }"
      : "=f"(scale)
      : "r"(row), "r"(rows), "r"(row * uint32_t{sizeof(float)}), "r"(stride), "l"(source));
  return scale;
}

template <class Tiling>
class alignas(16) ScaleRing {
  static constexpr int kM = Tiling::kM, kSpan = Tiling::kScaleSpan, kSpans = Tiling::kN / kSpan;
  static constexpr bool kSwapped = Tiling::kSwapped;

 public:
  // Scales are fetched for several steps at a time, because a row's lie together: one step alone
  // would touch a cache line for every row.
  static constexpr int kBatch = kM > 128 ? 4 : 8, kSlots = 2 * kBatch;

  // A batch on its way through the registers of one warp. A lane has one step of several rows.
  class Batch {
   public:
    // Rows past the edge get a scale of 0.
    template <class Product>
    __device__ __forceinline__ void fetch(const Product& product, Tile tile, int layer,
                                          int first_step, int end_step) {
      const MatmulParams& p = product.parts[0];
      const int matrix = MatrixChoice{layer, tile.expert}.in_tables(product);
      const int step = min(first_step + lane() % kBatch, end_step - 1);
#pragma unroll
      for (int i = 0; i < kOwnSpans; ++i) {
        const int first = min(own_span(i), kSpans - 1) * kSpan;
        const int column = min(tile.columns.origin + first % Tiling::kPartColumns, int(p.n) - 1);
        const MatmulParams& part =
            product.parts[Tiling::kParts > 1 ? first / Tiling::kPartColumns : 0];
        b_[i] = part.b_scale.at(column / kScaleBlock, matrix)[step];
      }
      int rows = tile.rows.end - row_at(lane() / kBatch);
      const float* source = p.a_scale.at(tile.rows.origin + row_at(lane() / kBatch)) + step;
      uint32_t stride = p.a_scale.row_stride;
      asm volatile("" : "+r"(rows), "+l"(source), "+r"(stride));  // or each load works them out
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i)
        a_[i] = load_scale(source, stride, row_at(i * kAtOnce), rows);
    }

    __device__ __forceinline__ void store(ScaleRing& ring, int half) const {
      float* slot = ring.slots_[half * kBatch + lane() % kBatch];
      float* rows = slot + lane() / kBatch;
#pragma unroll
      for (int span = 0; span < kOwnSpans; ++span) {
        if (!kSwapped && own_span(span) < kSpans) slot[kM + own_span(span)] = b_[span];
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) {
          if (kSwapped) rows[span * kM + i * kAtOnce] = a_[i] * b_[span];
          if (!kSwapped && span == 0) rows[i * kAtOnce] = a_[i];
        }
      }
    }

   private:
    static constexpr int kAtOnce = kWarpSize / kBatch, kOwnRows = kM / kAtOnce;
    static constexpr int kOwnSpans = kSwapped ? kSpans : ceil_div(kSpans, kAtOnce);

    __device__ static int lane() { return threadIdx.x % kWarpSize; }
    __device__ static int own_span(int i) { return kSwapped ? i : i * kAtOnce + lane() / kBatch; }

    float a_[kOwnRows], b_[kOwnSpans];
  };

  // The factors of one thread's sums in one step: `factors(i)` is that of sum i. As many as fit in
  // `kRegisters` are read at once, to be there when the sums are.
  template <int kRegisters>
  __device__ __forceinline__ auto factors(int index, Place first) const {
    const float* slot = slots_[index];
    if constexpr (kSwapped) {
      constexpr int kEarly = std::clamp(kRegisters / 4, 1, kM / 16);
      const auto* table =
          reinterpret_cast<const float4*>(slot + first.column / kSpan * kM) + first.row / 2;
      float4 early[kEarly];
#pragma unroll
      for (int i = 0; i < kEarly; ++i) early[i] = table[4 * i];
      return [=](int i) {
        const float4 four = i / 8 < kEarly ? early[i / 8] : table[i / 8 * 4];
        return i / 4 % 2 ? (i % 2 ? four.w : four.z) : (i % 2 ? four.y : four.x);
      };
    } else {
      constexpr int kEarly = std::clamp(kRegisters / 2, 1, kSpans);
      const float2 a = reinterpret_cast<const float2*>(slot)[first.row / 16 * 8 + first.row % 8];
      float early[kEarly];
#pragma unroll
      for (int span = 0; span < kEarly; ++span) early[span] = slot[kM + span];
      return [=](int i) {
        const int span = Tiling::offset(i).column / kSpan;
        return (i / 2 % 2 ? a.y : a.x) * (span < kEarly ? early[span] : slot[kM + span]);
      };
    }
  }

 private:
  // Without swap-AB a slot holds the rows' scales, and then the spans'. With it, a thread has many
  // rows and one span, so each span has a table of finished factors. Either way a thread's rows are
  // neighbours, because shared memory has no bandwidth to spare for narrow loads.
  __device__ static constexpr int row_at(int entry) {
    return kSwapped ? (entry & ~14) | (entry & 2) << 2 | (entry & 12) >> 1
                    : (entry & ~15) | (entry & 1) << 3 | (entry & 14) >> 1;
  }

  // The padding spreads a batch's writes over the banks.
  static constexpr int kEntries = kSwapped ? kSpans * kM : kM + kSpans, kPadding = 32 / kBatch;
  float slots_[kSlots][(ceil_div(kEntries, kPadding) | 1) * kPadding];
};

}  // namespace jq::cuda
