// How an operation declares itself. Both framework adapters offer whatever is registered here.
#pragma once

#include <array>
#include <string_view>
#include <variant>
#include <vector>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/checks.h"

namespace jq {

#if JQ_WITH_CUDA
using Backend = std::variant<cpu::CpuBackend, cuda::CudaBackend>;
#else
using Backend = std::variant<cpu::CpuBackend>;
#endif

using OptionValue = std::variant<int64_t, double, std::string_view>;

// One call, in a form that knows no framework. Both arrays are in the order of declaration.
struct Call {
  static constexpr int kMaxOperands = 24, kMaxOptions = 16;

  std::array<std::optional<Array>, kMaxOperands> operands;
  std::array<std::optional<OptionValue>, kMaxOptions> options;
};

struct Operation {
  const char* name;
  int version;  // part of the XLA target's name; raise it when a declaration changes its meaning
  std::vector<std::pair<std::string_view, int>> inputs, outputs;  // with their places in a `Call`
  std::vector<std::pair<std::string_view, OptionValue>> options;  // with their defaults
  Status (*run)(const Call&, const Backend&);

  size_t operand_count() const { return inputs.size() + outputs.size(); }
};

inline std::vector<Operation>& operations() {
  static std::vector<Operation> registered;
  return registered;
}

// The base of an operation's struct. Its members declare the operands and options, and receive
// those of a call. Its `run(backend)` checks them, so that no kernel can reach outside its arrays.
//
// Exported programs know operands by their order and options by name. So a new operand goes after
// all the others, and a new option's default keeps the old behaviour.
class Arguments {
 public:
  explicit Arguments(const Call& call, Operation* described = nullptr)
      : call_(call), described_(described) {}

 protected:
  Operand input(const char* name) {
    if (described_) described_->inputs.emplace_back(name, operands_);
    return {call_.operands.at(operands_++), name};
  }

  // Results are listed before scratch arrays, even if they were declared later.
  Operand output(const char* name, bool is_scratch = false) {
    if (described_) {
      auto& outputs = described_->outputs;
      outputs.emplace(is_scratch ? outputs.end() : outputs.begin() + results_++, name, operands_);
    }
    return {call_.operands.at(operands_++), name};
  }

  Operand scratch(const char* name) { return output(name, true); }

  template <class T>
  auto option(const char* name, T fallback) {  // a bool travels as an integer
    using Real = std::conditional_t<std::is_floating_point_v<T>, double, std::string_view>;
    using Value = std::conditional_t<std::is_integral_v<T>, int64_t, Real>;
    if (described_) described_->options.emplace_back(name, Value(fallback));
    return std::get<Value>(call_.options.at(options_++).value_or(Value(fallback)));
  }

 private:
  const Call& call_;
  Operation* described_;
  int operands_ = 0, results_ = 0, options_ = 0;
};

template <class Declaration>
struct Registration {
  Registration(const char* name, int version) {
    Operation& operation = operations().emplace_back(Operation{name, version});
    Declaration{Arguments(Call{}, &operation)};
    operation.run = [](const Call& call, const Backend& backend) {
      return std::visit([&](auto& each) { return Declaration{Arguments(call)}.run(each); },
                        backend);
    };
  }
};

}  // namespace jq
