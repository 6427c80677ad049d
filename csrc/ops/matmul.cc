// The product, and the operations that run it.
#include "core/params/matmul.h"

#include "core/params/slices.h"
#include "ops/activation.h"
#include "ops/operation.h"
#include "ops/product.h"

namespace jq {
namespace {

Status as_scratch(const Operand& operand, int64_t rows, const MatmulParams& p, Matrix& copy) {
  if (!operand) return {};
  const int64_t columns = round_up<int64_t>(p.k, kOperandAlignment);
  JQ_TRY(check_dense(operand, {p.a.dtype}, rows * columns));
  copy = {operand->data, columns, p.a.dtype};
  JQ_REQUIRE(copy.rows_aligned(kOperandAlignment), operand.error("is not aligned"));
  return {};
}

// With `x`, the operands `a` and `a_scale` are scratch for its codes and scales. If `b` is float
// too, which only panels may be, `x` is multiplied as it is and there are no scales.
struct Product : Arguments {
  Operand x, a, a_scale, a_zero_point, b, b_scale, b_sums, bias, index, out, a_scratch, b_scratch;
  bool takes_runs = false;  // whether `b` may have block scales for each of its rows

  bool block_scaled = option("block_scaled", false), fast_accum = option("fast_accum", false);
  std::string_view plan = option("plan", "");  // overrides the choice of kernel, for tests
  std::string_view layout = option("layout", "rows");
  int64_t n = option("n", 0);  // of panels, whose shape shows only the padded N
  int64_t cache_size = option("cache_size", 128);
  std::string_view out_dtype = option("out_dtype", "");  // not read: `out` has it

  Status run(const auto& backend) const {
    MatmulParams p{};
    JQ_TRY(read_inputs(backend, p));
    JQ_TRY(as_output(out, kFloats, p.m, p.n, p.out));
    return p.m && p.n ? backend.matmul(p, plan) : Status{};
  }

  Status read_inputs(const auto& backend, MatmulParams& p) const {
    p.fast_accum = fast_accum;
    JQ_TRY(read_layout(backend, layout, cache_size, p));
    JQ_TRY(require(b));
    const bool takes_floats = x.name;  // declared, even if this call lacks it
    const bool float_b = p.b_layout == Layout::kPanels && std::ranges::count(kFloats, b->dtype);
    const bool scaled = !(takes_floats && float_b);

    const Operand& activations = takes_floats ? x : a;
    JQ_TRY(as_matrix(activations, takes_floats ? kFloats : kCodes, p.a));
    p.m = activations->rows();
    p.k = activations->columns();
    if (takes_floats && scaled) {
      p.x = p.a;
      JQ_TRY(read_room_for_codes(p));
    }
    JQ_TRY(read_weight(scaled ? p.a.dtype : b->dtype, p));
    JQ_TRY(as_scratch(a_scratch, p.m, p, p.a_scratch));
    JQ_TRY(as_scratch(b_scratch, p.n, p, p.b_scratch));
    if (scaled) JQ_TRY(read_scales(p));
    p.b_is_ready = b->is_ready && (!index || index->is_ready);
    return as_optional_vector(bias, p.n, p.bias);
  }

  // The rows of codes may be padded past K.
  Status read_room_for_codes(MatmulParams& p) const {
    JQ_TRY(require(a));
    JQ_REQUIRE(a_scale && a_scale->rows() == p.m, a_scale.error("must have the rows of codes"));
    return as_output(a, kCodes, p.m, std::max(p.k, a->columns()), p.a);
  }

  Status read_weight(DType dtype, MatmulParams& p) const {
    switch (p.b_layout) {
      case Layout::kRows:
        JQ_TRY(as_matrix(b, {dtype}, p.b));
        JQ_REQUIRE(b->columns() >= p.k, "the rows of b are shorter than those of a");
        JQ_TRY(as_stack(index, *b, p.stack, p.n));
        p.b_matrix_stride = p.stack.size > 1 ? p.n * p.b.stride : 0;
        return {};
      case Layout::kPanels:
        JQ_TRY(as_index(index, b->size_from_end(3), p.stack));
        return read_panels(b, dtype, p.stack.size, n, p);
    }
    no_kernel_for("layout");
  }

  Status read_scales(MatmulParams& p) const {
    p.block_scaled = block_scaled;
    p.b_in_runs =
        takes_runs && block_scaled && p.n > 1 && b_scale && b_scale->size_from_end(1) == p.n;
    JQ_TRY(read_weight_tables(b_scale, b_sums, bool(a_zero_point), p.stack.size, p));
    return read_row_tables(a_scale, a_zero_point, p);
  }
};

struct ScaledMatmul : Product {
  explicit ScaledMatmul(const Arguments& arguments) : Product{arguments} {
    a = input("a"), a_scale = input("a_scale"), a_zero_point = input("a_zero_point");
    b = input("b"), b_scale = input("b_scale"), b_sums = input("b_sums");
    bias = input("bias"), index = input("index");
    out = output("out"), a_scratch = scratch("a_scratch"), b_scratch = scratch("b_scratch");
    takes_runs = true;
  }
};

// One operation, and not two, so that the product can start before `x` is quantised.
struct Linear : Product {
  explicit Linear(const Arguments& arguments) : Product{arguments} {
    x = input("x"), b = input("b"), b_scale = input("b_scale");
    bias = input("bias"), index = input("index");
    out = output("out"), a = scratch("codes"), a_scale = scratch("codes_scale");
    b_scratch = scratch("b_scratch");
  }
};

// Kept for stored programs: `ScaledMatmul` on panels, or without `a_scale`, `Linear` on panels.
struct PanelMatmul : Product {
  explicit PanelMatmul(const Arguments& arguments) : Product{arguments} {
    a = input("a"), a_scale = input("a_scale"), a_zero_point = input("a_zero_point");
    b = input("panels"), b_scale = input("b_scale"), b_sums = input("b_sums");
    bias = input("bias"), index = input("index"), out = output("out");
    const Operand codes = scratch("codes"), codes_scale = scratch("codes_scale");
    if (!a_scale) x = a, a = codes, a_scale = codes_scale;
    layout = "panels";
  }
};

// Leaves the first half of the weight's rows in `gate`, and gives the second to `up`.
Status split_weight(MatmulParams& gate, MatmulParams& up) {
  JQ_REQUIRE(gate.n % (2 * channel_unit(gate)) == 0,
             "b does not have two halves of whole blocks and panels");
  gate.n /= 2;
  up = gate;
  skip_channels(up, gate.n);
  advance(up.b_scratch.data, gate.n * up.b_scratch.stride * size_of(up.b.dtype));
  return {};
}

// Without `up`, `b` holds both halves. Without `a_scale`, `a` is float, as in `Linear`.
struct GatedMatmul : Product {
  Operand up, up_scale, up_sums, up_bias, up_scratch;
  std::string_view activation = option("activation", "silu");

  explicit GatedMatmul(const Arguments& arguments) : Product{arguments} {
    a = input("a"), a_scale = input("a_scale"), a_zero_point = input("a_zero_point");
    b = input("b"), b_scale = input("b_scale"), b_sums = input("b_sums");
    bias = input("bias"), index = input("index");
    up = input("up"), up_scale = input("up_scale"), up_sums = input("up_sums");
    up_bias = input("up_bias"), out = output("out");
    const Operand codes = scratch("codes"), codes_scale = scratch("codes_scale");
    b_scratch = scratch("b_scratch"), up_scratch = scratch("up_scratch");
    if (a_scale) {
      a_scratch = codes;
    } else {
      x = a, a = codes, a_scale = codes_scale;
    }
  }

  Status run(const auto& backend) const {
    GatedMatmulParams p{};
    JQ_TRY(as_choice("activation", activation, kActivationNames, p.activation));
    JQ_TRY(read_inputs(backend, p.gate));
    JQ_REQUIRE(std::ranges::count(kCodes, p.gate.b.dtype), "b must be int8 or fp8");
    JQ_TRY(up ? read_up(backend, p.gate, p.up) : split_weight(p.gate, p.up));
    JQ_TRY(as_output(out, kFloats, p.gate.m, p.gate.n, p.gate.out));
    p.up.out = p.gate.out;
    return p.gate.m && p.gate.n ? backend.gated_matmul(p, plan) : Status{};
  }

  Status read_up(const auto& backend, const MatmulParams& gate, MatmulParams& p) const {
    Product second = *this;
    second.b = up, second.b_scale = up_scale, second.b_sums = up_sums;
    second.bias = up_bias, second.b_scratch = up_scratch;
    JQ_TRY(second.read_inputs(backend, p));
    JQ_REQUIRE(p.b.dtype == gate.b.dtype && p.n == gate.n && p.stack.size == gate.stack.size,
               "up must have the dtype and the shape of b");
    return {};
  }
};

const Registration<GatedMatmul> kGatedMatmul("gated_matmul", 1);
const Registration<ScaledMatmul> kScaledMatmul("scaled_matmul", 1);
const Registration<Linear> kLinear("linear", 1);
const Registration<PanelMatmul> kPanelMatmul("panel_matmul", 1);

}  // namespace
}  // namespace jq
