// A mixture of experts, from the routing to the sum.
#include "core/params/slices.h"
#include "ops/activation.h"
#include "ops/experts.h"
#include "ops/operation.h"

namespace jq {
namespace {

constexpr std::string_view kFloatNames[] = {"float32", "float16", "bfloat16"};  // as in `kFloats`

// Without `up`, `gate` holds both halves. With the weights' sums, activations get a zero point.
struct Moe : Arguments {
  Operand x = input("x"), expert_ids = input("expert_ids");
  Operand expert_weights = input("expert_weights");
  ExpertWeight gate = {input("gate"), input("gate_scale"), input("gate_sums")};
  ExpertWeight up = {input("up"), input("up_scale"), input("up_sums")};
  ExpertWeight down = {input("down"), input("down_scale"), input("down_sums")};
  Operand first_expert = input("first_expert"), index = input("index");
  Operand amax_limit = input("amax_limit");
  Operand out = output("out"), bytes = scratch("workspace");

  std::string_view activation = option("activation", "silu");
  std::string_view out_dtype = option("out_dtype", "bfloat16");  // of the products, too
  bool block_scaled = option("block_scaled", false), fast_accum = option("fast_accum", false);
  bool down_block_scaled = option("down_block_scaled", false);
  double amax_cap = option("amax_cap", INFINITY);
  bool power_of_two = option("power_of_two", false);
  std::string_view plan = option("plan", "");  // overrides the choice of kernel, for tests
  std::string_view layout = option("layout", "rows"), down_layout = option("down_layout", "rows");
  int64_t n = option("n", 0);  // of `gate` in panels
  int64_t cache_size = option("cache_size", 128);
  bool float32_sum = option("float32_sum", false);  // leaves the result unrounded

  Status run(const auto& backend) const {
    MoeParams p{};
    Matrix tokens;
    int choice;
    JQ_TRY(as_choice("activation", activation, kActivationNames, p.gate_up.activation));
    JQ_TRY(as_choice("out_dtype", out_dtype, kFloatNames, choice));
    const DType dtype = kFloats.begin()[choice];
    JQ_TRY(as_matrix(x, kFloats, tokens));
    JQ_TRY(read_routing(p));
    JQ_TRY(read_weights(backend, p));
    JQ_TRY(as_output(out, {float32_sum ? DType::kFloat32 : dtype}, p.tokens, p.down.n, p.out));

    Workspace workspace(bytes);
    take_scratch(workspace, tokens, dtype, p);
    JQ_TRY(workspace.check());
    JQ_TRY(read_keywords(p.quantize_tokens));
    JQ_TRY(read_keywords(p.quantize_hidden));
    return p.tokens && p.down.n ? backend.moe(p, plan) : Status{};
  }

  Status read_routing(MoeParams& p) const {
    JQ_TRY(require(expert_ids));
    p.tokens = x->rows();
    const int64_t top_k = expert_ids->columns(), slots = saturating_product(p.tokens, top_k);
    JQ_REQUIRE(0 < top_k && std::max(top_k, slots) <= kMaxExtent, "top_k is out of range");
    p.top_k = int(top_k);
    JQ_TRY(as_integers(expert_ids, slots, p.expert_ids));
    JQ_TRY(require(expert_weights));
    JQ_TRY(as_optional_vector(expert_weights, slots, p.expert_weights));
    return first_expert ? as_integers(first_expert, 1, p.first_expert) : Status{};
  }

  Status read_weights(const auto& backend, MoeParams& p) const {
    const bool zero_point = bool(gate.sums);
    MatmulParams& first = p.gate_up.gate;
    first = {.m = p.tokens * p.top_k, .k = x->columns(), .fast_accum = fast_accum};
    p.down = first;
    first.block_scaled = block_scaled;
    JQ_TRY(read_layout(backend, layout, cache_size, first));
    JQ_TRY(gate.read(index, n, zero_point, first, p.experts));
    const auto read_alike = [&](const ExpertWeight& weight, int64_t n, MatmulParams& own) {
      int experts;
      JQ_TRY(weight.read(index, n, zero_point, own, experts));
      JQ_REQUIRE(experts == p.experts && own.stack.size == first.stack.size && own.n == n,
                 weight.codes.error("does not fit gate and x"));
      return Status{};
    };

    p.down.k = up.codes ? first.n : first.n / 2;
    JQ_REQUIRE(p.down.k > 0 && (up.codes || first.n % 2 == 0), "gate must have 2H > 0 channels");
    p.down.block_scaled = down_block_scaled;
    JQ_TRY(read_layout(backend, down_layout, cache_size, p.down));
    JQ_TRY(read_alike(down, first.k, p.down));
    if (!up.codes) return {};
    p.gate_up.up = first;
    JQ_TRY(read_alike(up, first.n, p.gate_up.up));
    JQ_REQUIRE(p.gate_up.up.b.dtype == first.b.dtype, "up must have the dtype of gate");
    return {};
  }

  void take_scratch(Workspace& workspace, const Matrix& tokens, DType dtype, MoeParams& p) const {
    const bool zero_point = bool(gate.sums);
    MatmulParams &first = p.gate_up.gate, &second = p.gate_up.up;
    const int64_t slots = first.m, h = p.down.k;
    MatmulParams by_token = first;
    by_token.m = p.tokens;
    for (MatmulParams* each : {&by_token, &first, &p.down}) {
      take_activations(workspace, zero_point, *each);
    }
    const Matrix hidden = workspace.matrix(slots, h, dtype);
    p.quantize_tokens = quantizer(tokens, by_token);
    p.quantize_hidden = quantizer(hidden, p.down);
    p.down.out = workspace.matrix(slots, p.down.n, dtype);

    if (up.codes || h % channel_unit(first) == 0) {
      if (!up.codes) {
        first.n = h;
        second = first;
        skip_channels(second, h);
      }
      second.a = first.a, second.a_scale = first.a_scale, second.a_zero_point = first.a_zero_point;
      second.out = first.out = hidden;
      (up.codes ? up : gate).take_scratch(workspace, p.experts, second);
    } else {
      first.out = workspace.matrix(slots, 2 * h, dtype);
      p.activate = {slots, h, first.out, first.out, hidden, p.gate_up.activation};
      advance(p.activate.up.data, h * size_of(dtype));
    }
    gate.take_scratch(workspace, p.experts, first);
    down.take_scratch(workspace, p.experts, p.down);

    p.slot_rows = workspace.vector<int32_t>(slots);
    p.group_starts = workspace.vector<int32_t>(p.experts);
    for (int32_t*& schedule : p.schedules) {
      schedule = workspace.vector<int32_t>(schedule_size(slots, p.experts));
    }
  }

  QuantizeParams quantizer(const Matrix& floats, const MatmulParams& product) const {
    QuantizeParams p = activation_quantizer(floats, product);
    if (!gate.sums) return p;
    p.rule = Rule::kInt8DynamicZeroPoint;
    p.zero_point = const_cast<int32_t*>(product.a_zero_point.data);
    return p;
  }

  Status read_keywords(QuantizeParams& p) const {
    JQ_REQUIRE(!power_of_two || is_fp8(p.rule), "power_of_two needs fp8");
    p.power_of_two = power_of_two;
    p.bounds.limit = float(amax_cap);
    return as_optional_pointer(amax_limit, 1, p.amax_limit);
  }
};

const Registration<Moe> kMoe("moe", 1);

}  // namespace
}  // namespace jq
