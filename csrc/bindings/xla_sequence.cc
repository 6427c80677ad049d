// Several operations as one XLA call. Kernels overlap only within a call, and XLA leaves a gap
// between two calls.
//
// The first of the `steps` has its operation in the attribute `name0`, its own call's attributes in
// `attributes0`, and so on. For each operand, `operands0` holds the number of a buffer (the inputs,
// and then the results), a rank, and a shape.
#include <algorithm>

#include "bindings/xla.h"

namespace jq {
namespace {

using Numbers = std::span<const int64_t>;

class Sequence {
 public:
  Status read_buffers(ffi::RemainingArgs inputs, ffi::RemainingRets results) {
    for (size_t i = 0; i < inputs.size() + results.size(); ++i) {
      if (i < inputs.size()) {
        const auto input = inputs.get<ffi::AnyBuffer>(i);
        JQ_REQUIRE(input.has_value(), "an input of the sequence is no array");
        buffers_.push_back(to_array(*input));
      } else {
        auto result = results.get<ffi::AnyBuffer>(i - inputs.size());
        JQ_REQUIRE(result.has_value(), "a result of the sequence is no array");
        buffers_.push_back(to_array(**result));
      }
    }
    return {};
  }

  Status run_step(const ffi::Dictionary& all, const std::string& number, const Backend& backend) {
    const auto name = all.get<std::string_view>("name" + number);
    const auto attributes = all.get<ffi::Dictionary>("attributes" + number);
    const auto operands = all.get<ffi::Span<const int64_t>>("operands" + number);
    JQ_REQUIRE(name && attributes && operands, "a step of the sequence is incomplete");
    const auto operation = std::ranges::find(operations(), *name, &Operation::name);
    JQ_REQUIRE(operation != operations().end(), "the sequence has an unknown operation");

    Call call;
    int64_t present;
    JQ_TRY(read_attributes(*operation, *attributes, call, present));
    Numbers rest = {operands->begin(), operands->size()};
    for (const auto& [_, slot] : operation->inputs) {
      if (present >> slot & 1) JQ_TRY(take_operand(rest, call.operands[slot]));
    }
    // Each kernel waits for the one before it, so only the last step's results can be unfinished.
    for (Array& buffer : buffers_) buffer.is_ready = true;
    for (const auto& [_, slot] : operation->outputs) {
      if (!(present >> slot & 1)) continue;
      JQ_TRY(take_operand(rest, call.operands[slot]));
      for (Array& buffer : buffers_) buffer.is_ready &= buffer.data != call.operands[slot]->data;
    }
    return run(*operation, call, backend);
  }

 private:
  Status take_operand(Numbers& rest, std::optional<Array>& operand) const {
    JQ_REQUIRE(
        rest.size() >= 2 && size_t(rest[0]) < buffers_.size() && size_t(rest[1]) <= rest.size() - 2,
        "a step of the sequence lacks an operand");
    const Array& buffer = buffers_[rest[0]];
    operand = buffer;
    operand->shape = rest.subspan(2, rest[1]);
    JQ_REQUIRE(std::ranges::all_of(operand->shape, [](int64_t size) { return size > 0; }) &&
                   operand->size() == buffer.size(),
               "an operand in the sequence is empty, or does not fit its buffer");
    rest = rest.subspan(2 + rest[1]);
    return {};
  }

  std::vector<Array> buffers_;
};

struct HandleSequence {
  template <class Device>
  Status operator()(const Device& backend, ffi::RemainingArgs inputs, ffi::RemainingRets results,
                    ffi::Dictionary attributes) const {
    Sequence sequence;
    JQ_TRY(sequence.read_buffers(inputs, results));
    const auto steps = attributes.get<int64_t>("steps");
    JQ_REQUIRE(steps.has_value(), "the sequence has no steps");
    for (int64_t i = 0; i < *steps; ++i) {
      const Device own = i + 1 < *steps ? backend.before_our_kernel() : backend;
      JQ_TRY(sequence.run_step(attributes, std::to_string(i), own));
    }
    return {};
  }
};

template <auto kBind>
nb::capsule capsule() {
  XLA_FFI_Handler* entry_point = [](XLA_FFI_CallFrame* frame) {
    static const ffi::Ffi* handler = kBind({});
    return handler->Call(frame);
  };
  return nb::capsule(reinterpret_cast<void*>(entry_point));
}

}  // namespace

nb::dict xla_sequence_handlers() {
  nb::dict handlers;
  handlers["cpu"] = capsule<bind_cpu<HandleSequence>>();
#if JQ_WITH_CUDA
  handlers["CUDA"] = capsule<bind_cuda<HandleSequence>>();
#endif
  return handlers;
}

}  // namespace jq
