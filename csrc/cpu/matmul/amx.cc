// Multiplies straight from the panel, while the next slab is fetched. oneDNN can only do one after
// the other, which costs most where the rows are few.
#include <cstring>
#include <type_traits>

#include "cpu/level.h"
#include "cpu/matmul/engine.h"
#include "cpu/matmul/tiles.h"
#include "cpu/prefetch.h"
#include "cpu/scratch.h"

namespace jq::cpu::amx {
namespace {

constexpr int kFewestRows = 5, kMostRows = 256;
// About a kilobyte a row, and no power of two, so that the rows fall into different cache sets.
constexpr int kInt8SlabDepth = 17 * 64, kBfloat16SlabDepth = 9 * 64;

// A run of K in a panel is as long as a row of totals, so both are cut into tiles alike: a band
// of 16 rows is four tiles side by side.
constexpr int kBandRowBytes = kPanelWidth * sizeof(float);
constexpr int kBandBytes = kTileRows * kBandRowBytes;

// Four registers hold sums, two hold activations, and two hold weights.
constexpr int kSumTiles = 4, kFirstA = 4, kFirstB = 6;

template <int kSum = 0, class Visit>
void for_each_sum(Visit visit) {
  visit(std::integral_constant<int, kSum>());
  if constexpr (kSum + 1 < kSumTiles) for_each_sum<kSum + 1>(visit);
}

// Prefetches some bytes in streams, a share at each of `turns` turns.
class Fetcher {
 public:
  Fetcher(const std::byte* data, int bytes, int turns)
      : data_(data), length_(bytes / kStreams), share_(round_up(ceil_div(length_, turns), 64)) {}

  void take_turn() {
    for (const int end = std::min(done_ + share_, length_); done_ < end; done_ += 64) {
      for (int stream = 0; stream < kStreams; ++stream) prefetch(data_, stream * length_ + done_);
    }
  }

 private:
  const std::byte* data_;
  int length_, share_, done_ = 0;
};

// Adds to a block of totals that is `kDown` tiles high and four tiles in all. A step is one tile
// deep.
template <bool kIntegers, int kDown>
void multiply_block(const Tiles& tiles, const std::byte* a, const std::byte* b, int steps,
                    std::byte* totals, Fetcher& fetcher) {
  constexpr int kAcross = kSumTiles / kDown;
  const int a_stride = steps * kTileRowBytes;
  const auto totals_of = [=](int sum) {
    return totals + sum / kAcross * kBandBytes + sum % kAcross * kTileRowBytes;
  };
  for_each_sum([&](auto sum) { tiles.load<sum>(totals_of(sum), kBandRowBytes); });
  for (int step = 0; step < steps; ++step, a += kTileRowBytes, b += kBandBytes) {
    for_each_sum([&](auto sum) {
      constexpr int kRow = sum / kAcross, kColumn = sum % kAcross;
      constexpr int kA = kFirstA + kRow, kB = kFirstB + kColumn % 2;
      if (kColumn == 0) tiles.load<kA>(a + kRow * kTileRows * a_stride, a_stride);
      if (kRow == 0) tiles.load_once<kB>(b + kColumn * kTileRowBytes, kBandRowBytes);
      tiles.multiply_add<kIntegers, sum, kA, kB>();
      fetcher.take_turn();
    });
  }
  for_each_sum([&](auto sum) { tiles.store<sum>(totals_of(sum), kBandRowBytes); });
}

// `b` is the slab's weights as int8 or bfloat16. Whole tiles of rows are read and written.
template <bool kIntegers>
__attribute__((flatten)) void multiply_slab(const Slab& slab, const std::byte* b, void* sums,
                                            bool fetches_next) {
  const int steps = slab.depth * (kIntegers ? 1 : 2) / kTileRowBytes;
  const int bands = ceil_div(slab.rows, kTileRows);
  const int bytes = slab.depth * kPanelWidth * size_of(slab.b_dtype);
  Fetcher fetcher(slab.b + bytes, fetches_next ? bytes : 0, bands * steps * kSumTiles);
  const Tiles tiles;
  for (int band = 0; band < bands; band += 2) {
    const std::byte* a = slab.a + band * kTileRows * steps * kTileRowBytes;
    std::byte* totals = static_cast<std::byte*>(sums) + band * kBandBytes;
    if (band + 1 == bands) return multiply_block<kIntegers, 1>(tiles, a, b, steps, totals, fetcher);
    for (const int left : {0, kBandRowBytes / 2}) {
      multiply_block<kIntegers, 2>(tiles, a, b + left, steps, totals + left, fetcher);
    }
  }
}

class TileEngine final : public Engine {
 public:
  TileEngine(Blocking b, const MatmulParams& p, bool packed, int threads)
      : Engine(b),
        packed_(packed),
        widened_(p.b.dtype == DType::kFp8 ? b.slab_depth * kPanelWidth * size_of(b.form) : 0,
                 threads),
        sums_(p.block_scaled ? b.stored_rows * kBandRowBytes : 0, threads) {}

  void multiply(const Slab& slab, bool, int member) override {
    const DType dtype = slab.b_dtype;
    if (dtype == DType::kInt8) return multiply_slab<true>(slab, slab.b, slab.totals, packed_);
    if (dtype == DType::kBfloat16) return multiply_slab<false>(slab, slab.b, slab.totals, packed_);
    if (dtype == DType::kFp8) return multiply_fp8(slab, widened_.part(member), sums_.part(member));
    no_kernel_for("dtype");
  }

 private:
  void multiply_fp8(const Slab& slab, std::byte* widened, std::byte* sums) const {
    kernels().widen(slab, Form::kBfloat16, widened);
    kernels().spread_nans(slab);
    if (!slab.factors) return multiply_slab<false>(slab, widened, slab.totals, packed_);
    memset(sums, 0, slab.rows * kBandRowBytes);
    multiply_slab<false>(slab, widened, sums, packed_);
    kernels().add_sums(slab, sums, nullptr);
  }

  const bool packed_;
  const Scratch widened_, sums_;
};

}  // namespace

std::unique_ptr<Engine> make_engine(const MatmulParams& p, bool packed, int threads) {
  const bool integers = p.b.dtype == DType::kInt8;
  if (level() != Level::kAmx || !(integers || fits_bfloat16(p))) return nullptr;
  if (p.m < kFewestRows || p.m > kMostRows || p.k == 0) return nullptr;

  const Form form = integers ? Form::kInt8 : Form::kBfloat16;
  const int depth = integers ? kInt8SlabDepth : kBfloat16SlabDepth;
  const int rows = rows_per_block(p, threads, kMostRows / size_of(form), kTileRows);
  const Blocking blocking = {form, p.block_scaled ? kScaleBlock : depth, rows,
                             round_up(rows, kTileRows)};
  return std::make_unique<TileEngine>(blocking, p, packed, threads);
}

}  // namespace jq::cpu::amx
