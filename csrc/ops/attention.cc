// A decoding step's attention. It writes into its cache, so only the decoder calls it, from JAX.
#include "core/params/attention.h"

#include "ops/operation.h"

namespace jq {
namespace {

Status as_aligned(const Operand& operand, DType dtype, int64_t size, auto*& pointer) {
  JQ_TRY(require(operand));
  JQ_TRY(check_dense(operand, {dtype}, size));
  JQ_REQUIRE(is_aligned(operand->data, 16), operand.error("must be aligned to 16 bytes"));
  pointer = static_cast<std::remove_reference_t<decltype(pointer)>>(operand->data);
  return {};
}

struct DecodeAttention : Arguments {
  Operand qkv = input("qkv"), keys = input("keys"), values = input("values"), cos = input("cos"),
          sin = input("sin"), position = input("position"), q_norm = input("q_norm"),
          k_norm = input("k_norm");
  Operand out = output("out"), new_keys = output("new_keys"), new_values = output("new_values");
  int64_t window = option("window", 0);  // 0 is none
  double eps = option("eps", 0.0);

  Status read_sizes(DecodeAttentionParams& p) const {
    JQ_REQUIRE(qkv && keys && qkv->rank() == 3 && keys->rank() == 3,
               "qkv and keys must have three axes");
    const int64_t batch = qkv->shape[0], groups = keys->shape[0], capacity = keys->shape[1];
    JQ_REQUIRE(batch > 0 && groups > 0 && groups % batch == 0, "keys must have the batch of qkv");
    JQ_REQUIRE(capacity > 0 && capacity <= kMaxExtent && qkv->rows() <= kMaxExtent,
               "the sizes are out of range");
    const int64_t kv_heads = groups / batch, heads = qkv->shape[1] - 2 * kv_heads;
    JQ_REQUIRE(heads > 0 && heads % kv_heads == 0, "each key must have as many queries");
    JQ_REQUIRE(qkv->columns() == 64 || qkv->columns() == 128, "a head must be 64 or 128 wide");
    JQ_REQUIRE(qkv->dtype == DType::kFloat16 || qkv->dtype == DType::kBfloat16,
               "qkv must be float16 or bfloat16");
    JQ_REQUIRE(window >= 0, "window must not be negative");
    p.batch = int(batch), p.heads = int(heads), p.kv_heads = int(kv_heads);
    p.head_dim = int(qkv->columns()), p.capacity = int(capacity);
    p.window = int(window ? std::min(window, capacity) : capacity);
    p.eps = float(eps), p.dtype = qkv->dtype;
    return {};
  }

  Status run(const cpu::CpuBackend&) const { return invalid("there is a kernel only for CUDA"); }

  Status run(const auto& backend) const {
    DecodeAttentionParams p{};
    JQ_TRY(read_sizes(p));
    const int64_t row = int64_t(p.batch) * p.head_dim, cache = row * p.kv_heads * p.capacity;
    JQ_TRY(as_aligned(qkv, p.dtype, row * (p.heads + 2 * p.kv_heads), p.qkv));
    JQ_TRY(as_aligned(cos, DType::kFloat32, p.head_dim / 2, p.cos));
    JQ_TRY(as_aligned(sin, DType::kFloat32, p.head_dim / 2, p.sin));
    if (q_norm) JQ_TRY(as_aligned(q_norm, p.dtype, p.head_dim, p.q_norm));
    if (k_norm) JQ_TRY(as_aligned(k_norm, p.dtype, p.head_dim, p.k_norm));
    JQ_TRY(require(position));
    JQ_TRY(as_index(position, p.capacity, p.position));
    JQ_TRY(as_aligned(out, p.dtype, row * p.heads, p.out));
    JQ_TRY(as_aligned(new_keys, p.dtype, cache, p.keys));
    JQ_TRY(as_aligned(new_values, p.dtype, cache, p.values));
    JQ_REQUIRE(values && values->data == p.values && keys->data == p.keys,
               "new_keys and new_values must be the memory of keys and values");
    return backend.run(p);
  }
};

const Registration<DecodeAttention> kDecodeAttention("decode_attention", 1);

}  // namespace
}  // namespace jq
