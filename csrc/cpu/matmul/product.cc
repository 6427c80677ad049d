// Splits a product into tasks, feeds an engine with slabs, and finishes each task while it is in
// cache. A weight that is not packed is packed slab by slab, so it gives the same bits.
#include "cpu/matmul/product.h"

#include <cstring>

#include "core/params/activations.h"
#include "cpu/backend.h"
#include "cpu/level.h"
#include "cpu/matmul/engine.h"
#include "cpu/matmul/onednn.h"
#include "cpu/prefetch.h"
#include "cpu/scratch.h"

namespace jq::cpu {
namespace {

constexpr int64_t kPreparedBytes = 32 << 20;  // of activations, at a time

class VectorEngine final : public Engine {
 public:
  VectorEngine(void (*kernel)(const Slab&), Form form, int slab_depth, int rows)
      : Engine({form, slab_depth, rows, rows}), kernel_(kernel) {}

  void multiply(const Slab& slab, bool, int) override { kernel_(slab); }

 private:
  void (*const kernel_)(const Slab&);
};

std::unique_ptr<Engine> make_engine(MatmulParams p, int row_multiple, bool packed, int threads) {
  if (p.m > 2 * row_multiple) p.m = round_up<int64_t>(p.m, row_multiple);
#if JQ_WITH_ONEDNN
  if (auto engine = amx::make_engine(p, packed, threads)) return engine;
  if (auto engine = onednn::make_engine(p, threads)) return engine;
#endif
  const Kernels& k = kernels();
  const Form form = p.b.dtype == DType::kInt8 ? Form::kInt16Pairs : Form::kFloat32;
  if (p.m <= kStreamedRows) {
    // A weight that is packed on the way has small slabs, which stay in the first-level cache.
    const int depth = packed ? kStreamedSlabDepth : kVectorSlabDepth;
    return std::make_unique<VectorEngine>(k.stream, form, depth, int(p.m));
  }
  const int rows = rows_per_block(p, threads, 192, 6);
  if (p.b.dtype == DType::kInt8 && k.multiply_bytes) {
    return std::make_unique<VectorEngine>(k.multiply_bytes, Form::kInt8, kVectorSlabDepth, rows);
  }
  return std::make_unique<VectorEngine>(k.multiply, form, kVectorSlabDepth, rows);
}

class Product {
 public:
  // With `gated`, `params` is its gate. The engine is made for a multiple of `row_multiple` rows.
  Product(const MatmulParams& params, Threading threading, const GatedMatmulParams* gated = nullptr,
          int row_multiple = 1)
      : p_(params),
        gated_(gated),
        kernels_(kernels()),
        packed_(params.b_layout == Layout::kPanels),
        matrix_(params.stack.read()),
        depth_(round_up<int64_t>(params.k, kPanelDepthMultiple)),
        threading_(threading),
        team_(threading, nanoseconds(params) * (gated ? 2 : 1)),
        engine_(make_engine(params, row_multiple, packed_, team_.size())),
        blocking_(engine_->blocking()),
        block_bytes_(blocking_.stored_rows * depth_ * size_of(blocking_.form)),
        blocks_at_once_(std::clamp<int64_t>(kPreparedBytes / (block_bytes_ + 1), 1, blocks())),
        prepared_(blocks_at_once_ * block_bytes_),
        totals_(blocking_.stored_rows * kPanelWidth * sizeof(float),
                team_.size() * blocking_.panels),
        factors_(params.block_scaled ? scale_blocks(blocking_.slab_depth) *
                                           (blocking_.block_rows + kPanelWidth) * sizeof(float)
                                     : 0,
                 team_.size()),
        slabs_(packed_ ? 0 : blocking_.slab_depth * kPanelWidth, team_.size()),
        ups_(gated ? blocking_.block_rows * task_width() * size_of(params.out.dtype) : 0,
             team_.size()) {}

  void run() {
    const int64_t width = task_width(), across = ceil_div(p_.n, width);
    for (int64_t first = 0; first < blocks(); first += blocks_at_once_) {
      const int64_t count = std::min(blocks_at_once_, blocks() - first);
      prepare(first, count);
      team_.run(count * across, [&](int64_t task, int member) {
        const int64_t block = task / across;
        run_task(prepared_.part() + block * block_bytes_, (first + block) * blocking_.block_rows,
                 task % across * width, member);
      });
    }
  }

 private:
  int64_t blocks() const { return ceil_div<int64_t>(p_.m, blocking_.block_rows); }

  static int scale_blocks(int depth) { return ceil_div(depth, kScaleBlock); }

  int slab_depth(int64_t k) const {
    return int(std::min<int64_t>(blocking_.slab_depth, depth_ - k));
  }

  int64_t slab_offset(int64_t k) const {
    return k * blocking_.stored_rows * size_of(blocking_.form);
  }

  // Converts blocks of activations, each to [slab][stored_rows][the slab's depth].
  void prepare(int64_t first_block, int64_t count) const {
    const Team team(threading_, 0.08 * count * block_bytes_);
    team.run(count * blocking_.stored_rows, [&](int64_t task, int) {
      const int64_t block = task / blocking_.stored_rows, row = task % blocking_.stored_rows;
      const int64_t a_row = (first_block + block) * blocking_.block_rows + row;
      const bool exists = row < blocking_.block_rows && a_row < p_.m;
      for (int64_t k = 0; k < depth_; k += blocking_.slab_depth) {
        const int depth = slab_depth(k);
        std::byte* out = prepared_.part() + block * block_bytes_ + slab_offset(k) +
                         row * depth * size_of(blocking_.form);
        kernels_.prepare(exists ? address(p_.a, a_row, k) : nullptr, p_.a.dtype,
                         exists ? int(std::min<int64_t>(depth, p_.k - k)) : 0, depth,
                         blocking_.form, out);
      }
    });
  }

  int task_width() const { return blocking_.panels * kPanelWidth; }

  int task_rows(int64_t row) const {
    return int(std::min<int64_t>(blocking_.block_rows, p_.m - row));
  }

  // A gate goes to its place in the result, and is activated there once its up values are known.
  void run_task(const std::byte* block, int64_t row, int64_t column, int member) const {
    const Matrix out = {address(p_.out, row, column), p_.out.stride, p_.out.dtype};
    multiply(p_, block, row, column, out, member);
    if (!gated_) return;
    const Matrix up = {ups_.part(member), task_width(), out.dtype};
    multiply(gated_->up, block, row, column, up, member);
    const int64_t columns = std::min<int64_t>(task_width(), p_.n - column);
    for (int i = 0; i < task_rows(row); ++i) {
      std::byte* gate = address(out, i);
      kernels_.gated(gated_->activation, gate, address(up, i), out.dtype, columns, gate);
    }
  }

  // `out` starts at the task's first row and column.
  void multiply(const MatmulParams& p, const std::byte* block, int64_t row, int64_t first_column,
                const Matrix& out, int member) const {
    Slab slab = {.b_dtype = p.b.dtype, .rows = task_rows(row)};
    const auto for_each_panel = [&](auto visit) {
      for (int i = 0; i < blocking_.panels && first_column + i * kPanelWidth < p.n; ++i) {
        slab.totals = totals_.part(member * blocking_.panels + i);
        visit(first_column + i * kPanelWidth);
      }
    };
    for_each_panel([&](int64_t column) {
      prefetch_scales(p, column);
      memset(slab.totals, 0, slab.rows * kPanelWidth * sizeof(float));
    });
    for (int64_t k = 0; k < depth_; k += blocking_.slab_depth) {
      slab.a = block + slab_offset(k);
      slab.depth = slab_depth(k);
      engine_->expect(slab.a, slab.depth);
      for_each_panel([&](int64_t column) {
        slab.b = weights(p, column, k, member);
        if (p.block_scaled) give_factors(p, slab, row, column, k, member);
        engine_->multiply(slab, k == 0, member);
      });
    }
    for_each_panel([&](int64_t column) {
      finish(p, slab, row, column, {address(out, 0, column - first_column), out.stride, out.dtype});
    });
  }

  bool has_row_scales() const { return p_.b_scale.data && !p_.block_scaled; }

  // With a small K, waiting for them at the end would be a good part of the task.
  void prefetch_scales(const MatmulParams& p, int64_t column) const {
    if (!has_row_scales()) return;
    for (int i = 0; i < panel_width(column); i += 64 / sizeof(float)) {
      prefetch<Cache::kFirst>(p.b_scale.at(column + i, matrix_));
    }
  }

  int panel_width(int64_t column) const {
    return int(std::min<int64_t>(kPanelWidth, p_.n - column));
  }

  const std::byte* weights(const MatmulParams& p, int64_t column, int64_t k, int member) const {
    const int64_t offset = matrix_ * p.b_matrix_stride;
    if (packed_) return address(p.b, column, offset + k * kPanelWidth);

    const std::byte* codes = address(p.b, column, offset + k);
    const int run = run_length(p.b.dtype), width = panel_width(column);
    const int count = int(std::min<int64_t>(slab_depth(k), p.k - k)), whole = count / run * run;
    std::byte* slab = slabs_.part(member);
    if (width < kPanelWidth || count < slab_depth(k)) memset(slab, 0, slab_depth(k) * kPanelWidth);
    kernels_.transpose(codes, p.b.stride, width, count / run, run, slab, kPanelWidth * run);
    for (int i = 0; whole < count && i < width; ++i) {
      memcpy(slab + whole * kPanelWidth + i * run, codes + i * p.b.stride + whole, count - whole);
    }
    return slab;
  }

  void give_factors(const MatmulParams& p, Slab& slab, int64_t row, int64_t column, int64_t k,
                    int member) const {
    const int blocks = scale_blocks(slab.depth);
    float *of_rows = factors_.part<float>(member), *of_columns = of_rows + blocks * slab.rows;
    slab.factors = of_rows;
    slab.column_factors = p.b_in_runs ? of_columns : nullptr;
    for (int j = 0; j < blocks; ++j) {
      const int64_t block = k / kScaleBlock + j;
      const float shared = p.b_in_runs ? 1.0f : p.b_scale.at(column / kScaleBlock, matrix_)[block];
      for (int i = 0; i < slab.rows; ++i) {
        of_rows[j * slab.rows + i] = p.a_scale.at(row + i)[block] * shared;
      }
      for (int i = 0; p.b_in_runs && i < kPanelWidth; ++i) {
        of_columns[j * kPanelWidth + i] =
            p.b_scale.at(std::min(column + i, p.n - 1), matrix_)[block];
      }
    }
  }

  void finish(const MatmulParams& p, const Slab& slab, int64_t row, int64_t column,
              const Matrix& out) const {
    Epilogue e = {.totals = slab.totals,
                  .integers = p.b.dtype == DType::kInt8,
                  .rows = slab.rows,
                  .columns = panel_width(column),
                  .out = out};
    const bool scaled = has_row_scales();
    if (scaled) e.a_scale = {p.a_scale.at(row), p.a_scale.row_stride};
    for (int i = 0; i < e.columns; ++i) {
      e.b_scale[i] = scaled ? *p.b_scale.at(column + i, matrix_) : 1.0f;
    }
    if (p.a_zero_point.data) {
      e.a_zero_point = {p.a_zero_point.at(row), p.a_zero_point.row_stride};
      for (int i = 0; i < e.columns; ++i) e.b_sums[i] = *p.b_sums.at(column + i, matrix_);
    }
    if (p.bias.data) {
      const auto* bias = static_cast<const std::byte*>(p.bias.data);
      kernels_.to_float32(bias + column * size_of(p.bias.dtype), p.bias.dtype, e.columns, e.bias);
    }
    kernels_.finish(e);
  }

  const MatmulParams& p_;
  const GatedMatmulParams* const gated_;
  const Kernels& kernels_;
  const bool packed_;
  const int64_t matrix_, depth_;
  const Threading threading_;
  const Team team_;
  const std::unique_ptr<Engine> engine_;
  const Blocking blocking_;
  const int64_t block_bytes_, blocks_at_once_;
  const Scratch prepared_, totals_, factors_, slabs_, ups_;
};

}  // namespace

double nanoseconds(const MatmulParams& p) {
  const double each_product = level() == Level::kAmx ? 0.002 : 0.01;
  return double(p.n) * p.k * size_of(p.b.dtype) * (0.06 + each_product * p.m) + 0.5 * p.m * p.n;
}

Status check_product(std::string_view plan) {
  JQ_REQUIRE(plan.empty(), "the CPU back end has no plans to choose from");
  return check_level();
}

void multiply_in_task(const MatmulParams& p, const GatedMatmulParams* gated) {
  // Groups come in every size, and oneDNN compiles a kernel for each number of rows.
  Product(p, Threading::kNone, gated, /*row_multiple=*/8).run();
}

Status CpuBackend::matmul(MatmulParams p, std::string_view plan) const {
  JQ_TRY(check_product(plan));
  JQ_TRY(quantize_activations(*this, p));
  Product(p, threading_).run();
  return {};
}

Status CpuBackend::gated_matmul(GatedMatmulParams p, std::string_view plan) const {
  JQ_TRY(check_product(plan));
  JQ_TRY(quantize_activations(*this, p.gate));
  Product(p.gate, threading_, &p).run();
  return {};
}

}  // namespace jq::cpu
