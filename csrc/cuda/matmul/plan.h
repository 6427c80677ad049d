// Which kernel a product gets, and in what configuration.
#pragma once

#include <string_view>

#include "core/params/matmul.h"
#include "cuda/device.h"

namespace jq::cuda {

inline constexpr int kTileDepth = kScaleBlock;  // every kernel steps through K by this much
inline constexpr int kMaxStages = 8;
inline constexpr int kStreamingChannels = 64;

enum class Math {
  kInt8,
  kFp8,       // each step's sums are added into float32 registers
  kFp8Fast,   // the sums stay in the tensor cores' narrow accumulator
  kFp8Block,  // each step's sums are scaled, and added into float32 registers
};

inline Math math_of(const MatmulParams& p) {
  if (p.a.dtype == DType::kInt8) return Math::kInt8;
  return p.block_scaled ? Math::kFp8Block : p.fast_accum ? Math::kFp8Fast : Math::kFp8;
}

// As text, a plan is the kernel's name and then its fields: "streaming m=16 n=64 cluster=2
// stages=8".
struct MatmulPlan {
  enum Kernel { kPortable, kStreaming, kPersistent };

  Kernel kernel;
  int m = 0, n = 0;  // the output tile of one block
  int cluster = 1;   // blocks that split K (streaming) or share a tile of the weight (persistent)
  int stages = 0;    // the most that the streaming kernel's pipeline may have
  int widen = 0;     // whether the portable kernel multiplies fp8 as float16
};

MatmulPlan choose_plan(const MatmulParams& params, const Device& device);

std::string to_text(const MatmulPlan& plan);
Status parse_plan(std::string_view text, MatmulPlan& plan);

// Each refuses a plan that it was not compiled for.
Status run_portable(const MatmulParams& params, const MatmulPlan& plan, const Queue& queue);
Status run_streaming(const MatmulParams& params, const MatmulPlan& plan, const Queue& queue);
Status run_persistent(const MatmulParams& params, const MatmulPlan& plan, const Queue& queue);

}  // namespace jq::cuda
