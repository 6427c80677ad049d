// A gated layer's activation as a step of its own.
#include "ops/activation.h"

#include "ops/operation.h"

namespace jq {
namespace {

struct GatedActivation : Arguments {
  Operand gate = input("gate"), up = input("up"), out = output("out");
  std::string_view activation = option("activation", "silu");

  Status run(const auto& backend) const {
    GatedActivationParams p{};
    JQ_TRY(as_choice("activation", activation, kActivationNames, p.activation));
    JQ_TRY(as_matrix(gate, kFloats, p.gate));
    p.rows = gate->rows();
    p.columns = gate->columns();
    if (up) {
      JQ_TRY(as_matrix(up, {p.gate.dtype}, p.rows, p.columns, p.up));
    } else {
      JQ_REQUIRE(p.columns % 2 == 0, "without up, gate must have an even number of columns");
      p.columns /= 2;
      p.up = p.gate;
      p.up.data = static_cast<char*>(p.gate.data) + p.columns * size_of(p.gate.dtype);
    }
    JQ_TRY(as_output(out, {p.gate.dtype}, p.rows, p.columns, p.out));
    return p.rows && p.columns ? backend.run(p) : Status{};
  }
};

const Registration<GatedActivation> kGatedActivation("gated_activation", 1);

}  // namespace
}  // namespace jq
