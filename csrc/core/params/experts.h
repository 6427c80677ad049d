#pragma once

#include "core/params/gated.h"
#include "core/params/quantize.h"

namespace jq {

// A contiguous vector of int32 or int64. `data` is null for an absent operand.
struct IntVector {
  const void* data = nullptr;
  DType dtype = DType::kInt32;

  JQ_INLINE int64_t read(int64_t index) const {
    return dtype == DType::kInt64 ? static_cast<const int64_t*>(data)[index]
                                  : static_cast<const int32_t*>(data)[index];
  }
};

// The int32s of scratch in which a GPU lists the tiles of a ragged product.
inline constexpr int64_t schedule_size(int64_t rows, int64_t experts) {
  return 4 * (rows / 16 + experts + 1);
}

// Consecutive groups of rows each meet their own expert's matrix. A negative size counts as 0,
// groups stop at row M, and the rows past the last group give zeros.
//
// `product.stack` picks the layer. The weight and its tables hold `stack.size * experts` matrices,
// `bias` is [experts, N], and `b_scratch` has room for one layer's experts.
struct RaggedMatmulParams {
  MatmulParams product;
  int experts;
  IntVector group_sizes;
  int32_t* schedule;  // aligned to 16 bytes
};

// The steps of 128 along K that one expert's product sums over.
struct Segment {
  int first, steps;
};

struct Segments {
  const int32_t *starts, *lengths;  // for each expert; if null, one expert has all of K
  int all_steps;

  // At least one step, and none outside the operands.
  JQ_INLINE Segment of(int expert) const {
    if (!starts) return {0, all_steps};
    const int first = clamp(starts[expert], 0, all_steps - 1);
    return {first, clamp(lengths[expert], 1, all_steps - first)};
  }
};

// out[e] = a[:, segment e] x b[:, segment e]: the gradient of experts' weights, whose K counts
// tokens. `out` has M rows for each expert. Scales are for runs of 128 on both sides, or else for
// each expert and row. There is no stack, zero point or bias.
struct SegmentedMatmulParams {
  MatmulParams product;
  int experts;
  Segments segments;
};

// A slot is one of a token's `top_k` choices. The products have a row for each slot, sorted by
// expert, and their weights are as in `RaggedMatmulParams`. They have no bias.
struct MoeParams {
  int64_t tokens;
  int top_k, experts;
  IntVector expert_ids;        // [tokens, top_k]
  FloatVector expert_weights;  // the same
  IntVector first_expert;      // one number; 0 if absent

  // All that these write, and the products' `a` with its tables, is scratch whose rows of codes are
  // aligned to `kOperandAlignment`.
  QuantizeParams quantize_tokens;  // its rows are then copied to `gate_up.gate.a`
  GatedMatmulParams gate_up;
  // Where the halves of a weight share a block or a panel, `gate_up.gate` is a plain product of all
  // 2H channels, `gate_up.up` is unused, and this step follows. Otherwise it has no rows.
  GatedActivationParams activate;
  QuantizeParams quantize_hidden;  // from the activated values to `down.a`
  MatmulParams down;
  Matrix out;  // [tokens, down.n], in the dtype of `down.out` or in float32

  int32_t* slot_rows;     // [tokens, top_k]
  int32_t* group_starts;  // [experts]
  int32_t* schedules[2];  // one for each product, aligned to 16 bytes

  // -1 for an id that names no expert here.
  JQ_INLINE int expert_of(int64_t slot) const {
    const int64_t id = expert_ids.read(slot), first = first_expert.data ? first_expert.read(0) : 0;
    const uint64_t expert = uint64_t(id) - uint64_t(first);
    return id >= first && expert < uint64_t(experts) ? int(expert) : -1;
  }
};

}  // namespace jq
