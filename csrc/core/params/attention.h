#pragma once

#include "core/types.h"

namespace jq {

// One decoding step's attention. Queries and the new key are normed (if there are weights) and
// rotated, the new key and value go into the cache at `position`, and each query attends to the
// cache up to there. All arrays are contiguous, and all but `cos` and `sin` have `dtype`.
struct DecodeAttentionParams {
  int batch, heads, kv_heads, head_dim, capacity;
  int window;  // how many positions a query sees, its own included
  float eps;
  DType dtype;
  const void* qkv;              // [batch, heads + 2 * kv_heads, head_dim]
  const float *cos, *sin;       // [head_dim / 2]
  const void *q_norm, *k_norm;  // [head_dim], or null
  StackIndex position;          // clamped to the capacity
  void *keys, *values;          // [batch * kv_heads, capacity, head_dim]
  void* out;                    // [batch, heads, head_dim]
};

}  // namespace jq
