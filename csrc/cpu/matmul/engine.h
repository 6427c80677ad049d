// What multiplies one slab: the vector kernels, AMX's tiles, or oneDNN.
#pragma once

#include <algorithm>
#include <memory>

#include "cpu/kernels/kernels.h"

namespace jq::cpu {

// How a product is tiled. A task is one block of rows times a few panels, done slab by slab.
struct Blocking {
  Form form;
  int slab_depth;
  int block_rows;
  int stored_rows;  // of a prepared block, whose last rows are zeros
  int panels = 1;
};

class Engine {
 public:
  explicit Engine(Blocking blocking) : blocking_(blocking) {}
  virtual ~Engine() = default;

  const Blocking& blocking() const { return blocking_; }

  // Lets an engine prefetch the activations that the next few slabs share.
  virtual void expect(const std::byte* /*a*/, int /*depth*/) const {}

  // Adds the slab's sums to its totals, which are zeros if it is the `first`.
  virtual void multiply(const Slab& slab, bool first, int member) = 0;

 private:
  Blocking blocking_;
};

inline bool fits_bfloat16(const MatmulParams& p) {
  return p.b.dtype == DType::kFp8 || (p.a.dtype == DType::kBfloat16 && p.b.dtype == p.a.dtype);
}

// Splits M into equal blocks of at most `most` rows, and into enough to give each thread a task.
inline int rows_per_block(const MatmulParams& p, int threads, int most, int multiple) {
  const int64_t wanted = ceil_div<int64_t>(threads, ceil_div<int64_t>(p.n, kPanelWidth));
  const int64_t blocks = std::max(wanted, ceil_div<int64_t>(p.m, most));
  return int(std::min(p.m, round_up<int64_t>(ceil_div(p.m, blocks), multiple)));
}

namespace amx {
// Null without AMX, and for a product that is left to the vector kernels or to oneDNN. Only a build
// with oneDNN defines this, since oneDNN is what finds AMX and asks the system for its use.
std::unique_ptr<Engine> make_engine(const MatmulParams& params, bool packed, int threads);
}  // namespace amx

}  // namespace jq::cpu
