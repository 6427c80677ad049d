// The XLA FFI adapter: one handler for each operation and platform.
#include "bindings/xla.h"

namespace jq {
namespace {

DType to_dtype(ffi::DataType type) {
  switch (type) {
    case ffi::S8: return DType::kInt8;
    case ffi::F8E4M3FN: return DType::kFp8;
    case ffi::S32: return DType::kInt32;
    case ffi::S64: return DType::kInt64;
    case ffi::F16: return DType::kFloat16;
    case ffi::BF16: return DType::kBfloat16;
    case ffi::F32: return DType::kFloat32;
    default: return DType::kOther;
  }
}

std::optional<OptionValue> to_option(const ffi::Dictionary& attributes, std::string_view name) {
  if (attributes.contains<int64_t>(name)) return *attributes.get<int64_t>(name);
  if (attributes.contains<double>(name)) return *attributes.get<double>(name);
  if (attributes.contains<std::string_view>(name)) return *attributes.get<std::string_view>(name);
  return {};
}

Status to_call(const Operation& operation, ffi::RemainingArgs inputs, ffi::RemainingRets results,
               ffi::Dictionary attributes, Call& call) {
  int64_t present;
  JQ_TRY(read_attributes(operation, attributes, call, present));

  size_t next_input = 0, next_result = 0;
  for (const auto& [name, slot] : operation.inputs) {
    if (!(present >> slot & 1)) continue;
    const auto buffer = inputs.get<ffi::AnyBuffer>(next_input++);
    JQ_REQUIRE(buffer.has_value(), "the call has too few inputs");
    call.operands[slot] = to_array(*buffer);
  }
  for (const auto& [name, slot] : operation.outputs) {
    if (!(present >> slot & 1)) continue;
    auto buffer = results.get<ffi::AnyBuffer>(next_result++);
    JQ_REQUIRE(buffer.has_value(), "the call has too few results");
    call.operands[slot] = to_array(**buffer);
  }
  JQ_REQUIRE(next_input == inputs.size() && next_result == results.size(),
             "the call has too many buffers");
  return {};
}

struct HandleOperation {
  const Operation& operation;

  Status operator()(const Backend& backend, ffi::RemainingArgs inputs, ffi::RemainingRets results,
                    ffi::Dictionary attributes) const {
    Call call;
    JQ_TRY(with_name(operation, to_call(operation, inputs, results, attributes, call)));
    return run(operation, call, backend);
  }
};

// XLA takes a plain function with no context, so each operation needs a function of its own.
template <auto kBind, size_t kIndex>
XLA_FFI_Error* entry_point(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler = kBind({operations()[kIndex]});
  return handler->Call(frame);
}

template <auto kBind, size_t... kIndices>
nb::capsule capsule_for(const Operation& operation, std::index_sequence<kIndices...>) {
  constexpr std::array kEntryPoints = {entry_point<kBind, kIndices>...};
  return nb::capsule(reinterpret_cast<void*>(kEntryPoints.at(&operation - operations().data())));
}

}  // namespace

Array to_array(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  const DType dtype = to_dtype(buffer.element_type());
  return {buffer.untyped_data(), dtype, {shape.begin(), shape.size()}, nullptr};
}

ffi::Error to_error(const Status& status) {
  if (status.ok()) return ffi::Error::Success();
  return status.code == Status::kInvalid ? ffi::Error::InvalidArgument(status.message)
                                         : ffi::Error::Internal(status.message);
}

Status read_attributes(const Operation& operation, const ffi::Dictionary& attributes, Call& call,
                       int64_t& present) {
  for (const std::string_view name : attributes) {
    if (name != "present") JQ_TRY(set_option(operation, name, to_option(attributes, name), call));
  }
  const auto bits = attributes.get<int64_t>("present");
  JQ_REQUIRE(bits.has_value() && *bits >> operation.operand_count() == 0,
             "present is missing, or names an unknown operand");
  present = *bits;
  return {};
}

nb::dict xla_handlers(const Operation& operation) {
  constexpr auto kRoom = std::make_index_sequence<32>();  // for this many operations
  nb::dict handlers;
  handlers["cpu"] = capsule_for<bind_cpu<HandleOperation>>(operation, kRoom);
#if JQ_WITH_CUDA
  handlers["CUDA"] = capsule_for<bind_cuda<HandleOperation>>(operation, kRoom);
#endif
  return handlers;
}

}  // namespace jq
