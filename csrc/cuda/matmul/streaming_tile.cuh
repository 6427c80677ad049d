// How the streaming kernel lays a tile of the output over its warpgroups, and stores it.
#pragma once

#include "cuda/matmul/tile_scales.cuh"
#include "cuda/matmul/wgmma.cuh"

namespace jq::cuda {

struct Place {
  int token, channel;
};

template <int kTokens>
struct StreamingTile {
  static constexpr int kChannels = kStreamingChannels;
  // Too few tokens to fill wgmma's 64 rows change sides with the channels.
  static constexpr bool kSwapped = kTokens < kWarpgroupRows;
  // Otherwise two warpgroups lie side by side, or one above the other.
  static constexpr bool kSideBySide = kTokens == kWarpgroupRows;
  static constexpr int kWarpgroups = kSwapped ? 1 : 2;
  static constexpr int kWidth = kSwapped ? kTokens : kSideBySide ? kChannels / 2 : kChannels;

  // How far sum i lies from a thread's first.
  __device__ static constexpr Place offset(int i) {
    const int down = i / 2 % 2 * 8, across = i / 4 * 8 + i % 2;
    return kSwapped ? Place{across, down} : Place{down, across};
  }

  // One warp's part, as the main loop sees it.
  struct View {
    unsigned warp;

    __device__ Place corner() const {
      return kSideBySide ? Place{0, int(warp / 4 * kWidth)}
                         : Place{int(warp / 4 * kWarpgroupRows), 0};
    }

    __device__ Place place_of_sum(int i) const {
      const int down = warp % 4 * kWarpRows + row_of_sum(i), across = column_of_sum(i);
      return kSwapped ? Place{across, down}
                      : Place{corner().token + down, corner().channel + across};
    }

    __device__ const void* rows(const auto& tiles) const {
      return kSwapped ? tiles.b[0] : tiles.a[corner().token];
    }
    __device__ const void* columns(const auto& tiles) const {
      return kSwapped ? tiles.a[0] : tiles.b[corner().channel];
    }

    // The tile lies within one block of the weight.
    __device__ auto factors(const auto& scales) const {
      float of_sum[kWidth / 2];
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        of_sum[i] = scales.a(place_of_sum(0).token + offset(i).token) * scales.b(0);
      }
      return [=](int i) { return of_sum[i]; };
    }
  };

  using EpilogueScales = TileScales<kTokens, kChannels>;

  // Finishes and stores some of a thread's sums. Nothing hides the latency of that, so this works
  // out all that it can before the main loop.
  class Writer {
   public:
    // `tile` is the tile's place in the output, and `first` that of the first sum in the tile.
    __device__ Writer(const MatmulParams& p, Place tile, Place first)
        : first_(first),
          room_{int(p.m) - tile.token - first.token, int(p.n) - tile.channel - first.channel},
          stride_(p.out.stride * size_of(p.out.dtype)),
          dtype_(uint32_t(p.out.dtype)),
          in_pairs_(p.n % 2 == 0 && p.out.rows_aligned(4)),
          has_zero_points_(p.a_zero_point.data != nullptr) {
      origin_ = static_cast<char*>(p.out.data) + (tile.token + first.token) * stride_ +
                int64_t{tile.channel + first.channel} * size_of(p.out.dtype);
      asm volatile(""
                   : "+l"(origin_), "+l"(stride_), "+r"(first_.token), "+r"(first_.channel),
                     "+r"(room_.token), "+r"(room_.channel), "+r"(dtype_), "+r"(in_pairs_),
                     "+r"(has_zero_points_));
    }

    template <int kCount, class Sum, int kSums>
    __device__ __forceinline__ void write(const Sum (&sums)[kSums],
                                          const EpilogueScales& scales) const {
      const auto token = [&](int i) { return scales.rows[first_.token + offset(i).token]; };
      float values[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = to_float(sums[i]);
      if (std::is_integral_v<Sum> && has_zero_points_) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          values[i] = remove_zero_point(sums[i], token(i),
                                        scales.column_sums[first_.channel + offset(i).channel]);
        }
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        values[i] = finish(values[i], token(i), scales.columns[first_.channel + offset(i).channel]);
      }
      if (DType(dtype_) == DType::kBfloat16) return store<bfloat16>(values);
      DType(dtype_) == DType::kFloat16 ? store<half>(values) : store<float>(values);
    }

   private:
    template <class T, int kCount>
    __device__ __forceinline__ void store(const float (&values)[kCount]) const {
      const auto store_at = [&]<class Value>(int i, Value value) {
        char* target = origin_ + offset(i).token * stride_ + offset(i).channel * sizeof(T);
        __builtin_assume(__isGlobal(target));
        if ((offset(i).token < room_.token) & (offset(i).channel < room_.channel)) {
          *reinterpret_cast<Value*>(target) = value;
        }
      };
      if (!kSwapped && sizeof(T) == 2 && in_pairs_) {
#pragma unroll
        for (int i = 0; i + 1 < kCount; i += 2)
          store_at(i, round_pair<T>(values[i], values[i + 1]));
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) store_at(i, T(values[i]));
      }
    }

    Place first_, room_;
    char* origin_;
    int64_t stride_;  // in bytes
    uint32_t dtype_, in_pairs_, has_zero_points_;
  };
};

}  // namespace jq::cuda
