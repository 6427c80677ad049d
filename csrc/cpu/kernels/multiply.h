// Products of activations and a slab of a panel.
#pragma once

#include "cpu/kernels/formats.h"

namespace jq::cpu {
namespace {

constexpr int kStripWidth = 2 * kLanes;  // the columns of a panel that are widened together
constexpr int kStrips = kPanelWidth / kStripWidth;
constexpr int kStreamedRows = 2;  // up to this many, weights are widened only in registers
constexpr int kTileRows = 6;      // 12 sums, a strip, an activation and a product fill 16 registers

// One run of K in one strip, widened. Each step is one multiply-add, by one `Word` of activations.
template <class T>
struct Run {
  static constexpr bool kIntegers = std::is_same_v<T, int8_t>;
  static constexpr int kLength = kIntegers                                      ? 4
                                 : sizeof(T) == 4 || std::is_same_v<T, Float16> ? 1
                                                                                : 2;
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

void add_to_totals(const Slab& slab, int row, int column, Ints sums) {
  int32_t* totals = static_cast<int32_t*>(slab.totals) + row * kPanelWidth + column;
  write(load(totals) + sums, totals);
}

void add_to_totals(const Slab& slab, int row, int column, Floats sums) {
  float* totals = static_cast<float*>(slab.totals) + row * kPanelWidth + column;
  write(load(totals) + (slab.factors ? sums * slab.factors[row] : sums), totals);
}

// Spreads the prefetches of the weights that come next over the work on those in hand.
class Lookahead {
 public:
  Lookahead(const std::byte* slab, int offset, int bytes, int steps)
      : next_(reinterpret_cast<uintptr_t>(slab) + offset),
        stride_(std::min(64, ceil_div(bytes, steps))) {}

  void step() {
    prefetch(reinterpret_cast<const void*>(next_), 0);
    next_ += stride_;
  }

 private:
  uintptr_t next_, stride_;
};

// With one row the product is a stream of weights, which go from memory straight to registers.
template <class T>
JQ_KERNEL void stream_row(const Slab& slab, int row) {
  using R = Run<T>;
  constexpr int kAtOnce = std::min(kStrips, 4), kPrefetched = 2048;
  const int runs = slab.depth / R::kLength;
  const auto* a = reinterpret_cast<const typename R::Word*>(slab.a) + row * runs * R::kSteps;
  for (int first = 0; first < kStrips; first += kAtOnce) {
    typename R::Vector sums[kAtOnce][2] = {};
    for (int64_t run = 0; run < runs; ++run) {
      JQ_UNROLL for (int line = 0; line < kAtOnce * R::kBytes; line += 64) {
        prefetch(slab.b, (run * kStrips + first) * R::kBytes + line + kPrefetched);
      }
      JQ_UNROLL for (int strip = 0; strip < kAtOnce; ++strip) {
        const R b(slab.b, run, first + strip);
        JQ_UNROLL for (int step = 0; step < R::kSteps; ++step) {
          const auto value = splat(a[run * R::kSteps + step]);
          sums[strip][0] = multiply_add(value, b.steps[step][0], sums[strip][0]);
          sums[strip][1] = multiply_add(value, b.steps[step][1], sums[strip][1]);
        }
      }
    }
    JQ_UNROLL for (int i = 0; i < 2 * kAtOnce; ++i) {
      add_to_totals(slab, row, first * kStripWidth + i * kLanes, sums[i / 2][i % 2]);
    }
  }
}

// One strip of a slab, widened.
template <class T>
struct Strip {
  typename Run<T>::Vector vectors[2 * kVectorSlabDepth];
  int column;
  int64_t steps;
};

template <int kRows, class T>
JQ_KERNEL __attribute__((noinline)) void multiply_tile(const Slab& slab, int first_row,
                                                       const Strip<T>& strip, Lookahead& shared) {
  using Vector = typename Run<T>::Vector;
  const int64_t steps = strip.steps;
  const auto* a = reinterpret_cast<const typename Run<T>::Word*>(slab.a) + first_row * steps;
  Lookahead ahead = shared;
  Vector sums[kRows][2] = {};
  for (int64_t step = 0; step < steps; ++step) {
    ahead.step();
    const Vector left = strip.vectors[2 * step], right = strip.vectors[2 * step + 1];
    JQ_UNROLL for (int row = 0; row < kRows; ++row) {
      const Vector value = splat(a[row * steps + step]);
      sums[row][0] = multiply_add(value, left, sums[row][0]);
      sums[row][1] = multiply_add(value, right, sums[row][1]);
    }
  }
  shared = ahead;
  JQ_UNROLL for (int i = 0; i < 2 * kRows; ++i) {
    add_to_totals(slab, first_row + i / 2, strip.column + i % 2 * kLanes, sums[i / 2][i % 2]);
  }
}

template <int kRows, class T>
void multiply_strip(const Slab& slab, int row, const Strip<T>& strip, Lookahead& ahead) {
  // A last tile of two rows would wait on its own sums, so eight rows make two tiles of four.
  for (; row + kRows <= slab.rows && !(kRows > 4 && slab.rows - row == 8); row += kRows) {
    multiply_tile<kRows>(slab, row, strip, ahead);
  }
  if constexpr (kRows > 1) multiply_strip<kRows - 1>(slab, row, strip, ahead);
}

// With more rows, each strip is widened once, into the first-level cache.
template <class T>
JQ_KERNEL void multiply_rows(const Slab& slab) {
  using R = Run<T>;
  const int runs = slab.depth / R::kLength, bytes = runs * R::kBytes;
  Strip<std::conditional_t<R::kIntegers, int8_t, float>> strip;
  strip.steps = runs * R::kSteps;
  for (int index = 0; index < kStrips; ++index) {
    for (int run = 0; run < runs; ++run) {
      const R b(slab.b, run, index);
      JQ_UNROLL for (int i = 0; i < 2 * R::kSteps; ++i) {
        strip.vectors[2 * R::kSteps * run + i] = b.steps[i / 2][i % 2];
      }
    }
    strip.column = index * kStripWidth;
    Lookahead ahead(slab.b, (kStrips + index) * bytes, bytes,
                    ceil_div(slab.rows, kTileRows) * strip.steps);
    multiply_strip<kTileRows>(slab, 0, strip, ahead);
  }
}

void multiply(const Slab& slab) {
  with_weight_type(slab.b_dtype, [&]<class T>(T) {
    if (slab.rows > kStreamedRows) return multiply_rows<T>(slab);
    for (int row = 0; row < slab.rows; ++row) stream_row<T>(slab, row);
  });
}

JQ_KERNEL void widen_slab(const Slab& slab, Form form, std::byte* out) {
  with_weight_type(slab.b_dtype, [=]<class T>(T) {
    using R = Run<T>;
    if constexpr (!R::kIntegers) {
      constexpr int kPrefetched = 2048;
      float* words = reinterpret_cast<float*>(out);
      for (int run = 0; run < slab.depth / R::kLength; ++run) {
        JQ_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
          prefetch(slab.b, (run * kStrips + strip) * R::kBytes + kPrefetched);
          const R b(slab.b, run, strip);
          JQ_UNROLL for (int half = 0; half < 2; ++half) {
            const int column = strip * kStripWidth + half * kLanes;
            if (form == Form::kBfloat16) {  // only fp8 comes here, and needs no rounding
              const Uints pair =
                  Uints(b.steps[0][half]) >> 16 | Uints(b.steps[R::kSteps - 1][half]);
              write(pair, words + run * kPanelWidth + column);
              continue;
            }
            JQ_UNROLL for (int step = 0; step < R::kSteps; ++step) {
              write(b.steps[step][half], words + (run * R::kSteps + step) * kPanelWidth + column);
            }
          }
        }
      }
    }
  });
}

// `excess`, if present, is in every row of integer sums and does not belong there.
JQ_KERNEL void add_sums(const Slab& given, const void* sums, const int32_t* excess) {
  const Slab slab = given;
  for (int row = 0; row < slab.rows; ++row) {
    for (int column = 0; column < kPanelWidth; column += kLanes) {
      const Ints bits = load(static_cast<const int32_t*>(sums) + row * kPanelWidth + column);
      if (slab.b_dtype != DType::kInt8) {
        add_to_totals(slab, row, column, Floats(bits));
      } else {
        add_to_totals(slab, row, column, excess ? bits - load(excess + column) : bits);
      }
    }
  }
}

JQ_KERNEL void spread_nans(const Slab& slab) {
  constexpr int kRunBytes = 2 * kPanelWidth, kVectors = kRunBytes / sizeof(Ubytes);
  Ubytes largest[kVectors] = {};
  for (int run = 0; run < slab.depth / 2; ++run) {
    JQ_UNROLL for (int i = 0; i < kVectors; ++i) {
      const Ubytes codes = read<Ubytes>(slab.b + run * kRunBytes + i * sizeof(Ubytes)) | 0x80;
      largest[i] = codes > largest[i] ? codes : largest[i];
    }
  }
  Ints any = {};
  JQ_UNROLL for (const Ubytes codes : largest) any |= Ints(codes == 0xff);
  int32_t found = 0;
  for (int lane = 0; lane < kLanes; ++lane) found |= any[lane];
  for (int i = 0; found && i < kRunBytes; ++i) {
    if (largest[i / sizeof(Ubytes)][i % sizeof(Ubytes)] != 0xff) continue;
    for (int row = 0; row < slab.rows; ++row) {
      static_cast<float*>(slab.totals)[row * kPanelWidth + i / 2] = NAN;
    }
  }
}

void prepare_int8(const int8_t* a, int count, Form form, std::byte* out) {
  if (form == Form::kUint8) {
    for (int i = 0; i < count; ++i) out[i] = std::byte(a[i] ^ 0x80);
    return;
  }
  int i = 0;
  for (; i + int(sizeof(Bytes)) <= count; i += sizeof(Bytes)) {
    const Shorts codes = read<Shorts>(a + i);
    Bytes pairs[2];
    interleave<4>(Bytes(Shorts(Ushorts(codes) << 8) >> 8), Bytes(codes >> 8), pairs[0], pairs[1]);
    scatter_lanes(pairs[0], out + 2 * i, 32);
    scatter_lanes(pairs[1], out + 2 * i + 16, 32);
  }
  for (; i < round_up(count, 4); ++i) {
    const int place = (i & ~3) | (i & 1) << 1 | (i & 2) >> 1;
    write(int16_t(i < count ? a[i] : 0), out + 2 * place);
  }
}

template <class T>
void prepare_fp8(const Fp8* a, int count, T* out) {
  for_each_vector(
      0, count, [=](int64_t i, auto lanes) { store(load(a + i, lanes) * 256.0f, out + i, lanes); });
}

JQ_KERNEL void prepare(const void* a, DType dtype, int count, int depth, Form form,
                       std::byte* out) {
  memset(out + count * size_of(form), form == Form::kUint8 ? 0x80 : 0,
         (depth - count) * size_of(form));
  if (count == 0) return;
  const Fp8* fp8 = static_cast<const Fp8*>(a);
  if (form == Form::kInt8 || (form == Form::kBfloat16 && dtype == DType::kBfloat16)) {
    memcpy(out, a, count * size_of(form));
  } else if (dtype == DType::kInt8) {
    prepare_int8(static_cast<const int8_t*>(a), count, form, out);
  } else if (dtype != DType::kFp8) {
    to_float32(a, dtype, count, reinterpret_cast<float*>(out));
  } else if (form == Form::kBfloat16) {
    prepare_fp8(fp8, count, reinterpret_cast<Bfloat16*>(out));
  } else {
    prepare_fp8(fp8, count, reinterpret_cast<float*>(out));
  }
}

}  // namespace
}  // namespace jq::cpu
