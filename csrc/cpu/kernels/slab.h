// How the products read a slab's weights, and add to its totals.
#pragma once

#include "cpu/kernels/formats.h"

namespace jq::cpu {
namespace {

constexpr int kStripWidth = 2 * kLanes;  // the columns of a panel that are widened together
constexpr int kStrips = kPanelWidth / kStripWidth;

// One run of K in one strip, widened. Each step is one multiply-add, by one `Word` of activations.
template <class T>
struct Run {
  static constexpr bool kIntegers = std::is_same_v<T, int8_t>;
  static constexpr int kLength = run_length(kDTypeOf<T>);
  static constexpr int kSteps = std::min(kLength, 2);
  static constexpr int kBytes = kStripWidth * kLength * sizeof(T);
  using Word = std::conditional_t<kIntegers, int32_t, float>;
  using Vector = std::conditional_t<kIntegers, Ints, Floats>;

  Run(const std::byte* slab, int64_t run, int strip) {
    const std::byte* from = slab + (run * kStrips + strip) * kBytes;
    JQ_UNROLL for (int half = 0; half < 2; ++half) {
      const std::byte* own = from + half * kBytes / 2;
      if constexpr (kIntegers) {
        steps[0][half] = Ints(Shorts(read<Ushorts>(own) << 8) >> 8);
        steps[1][half] = Ints(read<Shorts>(own) >> 8);
      } else if constexpr (std::is_same_v<T, Fp8>) {
        const Ushorts codes = read<Ushorts>(from);
        const Ushorts even = fp8_to_float16(Shorts(codes << 8)),
                      odd = fp8_to_float16(Shorts(codes));
        steps[0][half] = from_float16(half ? high_half(even) : low_half(even));
        steps[1][half] = from_float16(half ? high_half(odd) : low_half(odd));
      } else if constexpr (std::is_same_v<T, Bfloat16>) {
        steps[0][half] = Floats(read<Uints>(own) << 16);
        steps[1][half] = Floats(read<Uints>(own) & 0xffff0000);
      } else {
        steps[0][half] = load(reinterpret_cast<const T*>(own));
      }
    }
  }

  Vector steps[kSteps][2];
};

template <class Visit>
void with_weight_type(DType dtype, Visit visit) {
  if (dtype == DType::kInt8) return visit(int8_t{});
  if (dtype == DType::kFp8) return visit(Fp8{});
  with_float_type(dtype, visit);
}

// The sums are of one block of K, which is the first unless the slab is streamed.
void add_to_totals(const Slab& slab, int row, int column, Ints sums, int /*block*/ = 0) {
  int32_t* totals = static_cast<int32_t*>(slab.totals) + row * kPanelWidth + column;
  write(load(totals) + sums, totals);
}

void add_to_totals(const Slab& slab, int row, int column, Floats sums, int block = 0) {
  float* totals = static_cast<float*>(slab.totals) + row * kPanelWidth + column;
  if (slab.factors) {
    const float factor = slab.factors[block * slab.rows + row];
    sums *= slab.column_factors ? load(slab.column_factors + block * kPanelWidth + column) * factor
                                : splat(factor);
  }
  write(load(totals) + sums, totals);
}

// Widening reads an fp8 NaN as a number, so NaNs are looked for apart.
class NanFinder {
 public:
  void see(const std::byte* fp8) {
    const Ubytes codes = read<Ubytes>(fp8) | 0x80;
    largest_ = codes > largest_ ? codes : largest_;
  }

  bool found_at(int byte) const { return largest_[byte] == 0xff; }

  bool found() const {
    const Ints nans = Ints(largest_ == 0xff);
    int32_t any = 0;
    for (int lane = 0; lane < kLanes; ++lane) any |= nans[lane];
    return any;
  }

 private:
  Ubytes largest_ = {};
};

JQ_KERNEL void spread_nans(const Slab& slab) {
  constexpr int kRunBytes = 2 * kPanelWidth, kVectors = kRunBytes / sizeof(Ubytes);
  NanFinder finders[kVectors];
  for (int run = 0; run < slab.depth / 2; ++run) {
    JQ_UNROLL for (int i = 0; i < kVectors; ++i) {
      finders[i].see(slab.b + run * kRunBytes + i * sizeof(Ubytes));
    }
  }
  bool found = false;
  JQ_UNROLL for (const NanFinder& finder : finders) found |= finder.found();
  for (int i = 0; found && i < kRunBytes; ++i) {
    if (!finders[i / sizeof(Ubytes)].found_at(i % sizeof(Ubytes))) continue;
    for (int row = 0; row < slab.rows; ++row) {
      static_cast<float*>(slab.totals)[row * kPanelWidth + i / 2] = NAN;
    }
  }
}

}  // namespace
}  // namespace jq::cpu
