// Which kernel a product gets, and in what configuration.
#pragma once

#include <compare>
#include <string_view>

#include "cuda/device.h"
#include "cuda/matmul/product.h"

namespace jq::cuda {

inline constexpr int kTileDepth = kScaleBlock;  // every kernel steps through K by this much
inline constexpr int kMaxStages = 8;

enum class Math {
  kInt8,
  kFp8,       // each step's sums are added into float32 registers
  kFp8Fast,   // the sums stay in the tensor cores' narrow accumulator
  kFp8Block,  // each step's sums are scaled, and added into float32 registers
};

inline Math math_of(const MatmulParams& p) {
  if (p.a.dtype == DType::kInt8) return Math::kInt8;
  if (p.a.dtype != DType::kFp8) no_kernel_for("dtype");
  return p.block_scaled ? Math::kFp8Block : p.fast_accum ? Math::kFp8Fast : Math::kFp8;
}

// As text, a plan is the kernel's name and then its fields: "hopper m=48 n=128 swap=1 split=2".
struct MatmulPlan {
  enum Kernel { kPortable, kHopper };

  Kernel kernel;
  int m = 0, n = 0;  // a block's tile: rows of `a`, and rows of `b` in all parts together
  int widen = 0;     // whether the portable kernel multiplies fp8 as float16

  // The rest is for Hopper.
  int swap = 0;                  // swap-AB: whether wgmma's rows are those of `b`
  int share_a = 1, share_b = 1;  // 2 for the operand, if any, that a pair of blocks loads once
  int split = 1;                 // blocks that split K; needs `swap`

  int cluster() const { return share_a * share_b * split; }
};

// All that the choice of a plan goes by.
struct Problem {
  int64_t m, n, k;
  Math math;
  DType out_dtype;
  int parts, experts;
  ProductKind kind;

  template <class Product>
  static Problem of(const Product& product) {
    const MatmulParams& p = product.parts[0];
    return {
        p.m, p.n, p.k, math_of(p), p.out.dtype, Product::kParts, product.experts, kKindOf<Product>};
  }

  auto operator<=>(const Problem&) const = default;
};

MatmulPlan choose_plan(const Problem& problem, const Device& device);

std::string to_text(const MatmulPlan& plan);
Status parse_plan(std::string_view text, MatmulPlan& plan);

// Each refuses a plan that it was not compiled for.
template <class Product>
Status run_portable(const Product& product, const MatmulPlan& plan, const Queue& queue);
template <Math kMath, class Product>
Status run_hopper(const Product& product, const MatmulPlan& plan, const Queue& queue);

}  // namespace jq::cuda
