// The XLA FFI adapter: one handler for each operation and platform.
#include <utility>

#include "bindings/bindings.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "xla/ffi/api/ffi.h"

namespace jq {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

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

Array to_array(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  return {buffer.untyped_data(),
          to_dtype(buffer.element_type()),
          {shape.begin(), shape.size()},
          nullptr};
}

template <class T>
void add_if_typed(const ffi::Dictionary& attributes, std::string_view name, Options& options) {
  if (attributes.contains<T>(name)) options.add(name, *attributes.get<T>(name));
}

// XLA has no optional buffers: bit i of the attribute `present` says that operand i is passed.
Status to_call(const Operation& operation, ffi::RemainingArgs inputs, ffi::RemainingRets results,
               ffi::Dictionary attributes, Call& call) {
  for (const std::string_view name : attributes) {
    add_if_typed<int64_t>(attributes, name, call.options);
    add_if_typed<double>(attributes, name, call.options);
    add_if_typed<std::string_view>(attributes, name, call.options);
  }
  int64_t present;
  JQ_TRY(call.options.read("present", present));

  size_t next_input = 0, next_result = 0;
  for (int slot = 0; slot < Call::kMaxOperands; ++slot) {
    if (!(present >> slot & 1)) continue;
    if (slot < operation.inputs) {
      const auto buffer = inputs.get<ffi::AnyBuffer>(next_input++);
      JQ_REQUIRE(buffer.has_value(), "the call has too few inputs");
      call.operands[slot] = to_array(*buffer);
    } else {
      auto buffer = results.get<ffi::AnyBuffer>(next_result++);
      JQ_REQUIRE(buffer.has_value(), "the call has too few results");
      call.operands[slot] = to_array(**buffer);
    }
  }
  JQ_REQUIRE(next_input == inputs.size() && next_result == results.size(),
             "the call has too many buffers");
  return {};
}

ffi::Error handle(const Operation& operation, const Backend& backend, ffi::RemainingArgs inputs,
                  ffi::RemainingRets results, ffi::Dictionary attributes) {
  Call call;
  Status status = with_name(operation, to_call(operation, inputs, results, attributes, call));
  if (status.ok()) status = run(operation, call, backend);
  if (status.ok()) return ffi::Error::Success();
  return status.code == Status::kInvalid ? ffi::Error::InvalidArgument(status.message)
                                         : ffi::Error::Internal(status.message);
}

template <size_t kIndex>
XLA_FFI_Error* cpu_handler(XLA_FFI_CallFrame* frame) {
  static const auto* handler =
      ffi::Ffi::Bind()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To([](auto... call) {
            return handle(kOperations[kIndex], cpu::CpuBackend(cpu::Threading::kOwnPool), call...);
          })
          .release();
  return handler->Call(frame);
}

template <size_t kIndex>
XLA_FFI_Error* cuda_handler(XLA_FFI_CallFrame* frame) {
  static const auto* handler =
      ffi::Ffi::Bind()
          .Ctx<ffi::PlatformStream<cuda::Stream>>()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To(
              [](cuda::Stream stream, auto... call) {
                return handle(kOperations[kIndex], cuda::CudaBackend(stream), call...);
              },
              {ffi::Traits::kCmdBufferCompatible})
          .release();
  return handler->Call(frame);
}

template <size_t kIndex>
void add_handlers(nb::dict& handlers) {
  nb::dict platforms;
  platforms["cpu"] = nb::capsule(reinterpret_cast<void*>(cpu_handler<kIndex>));
#if JQ_WITH_CUDA
  platforms["CUDA"] = nb::capsule(reinterpret_cast<void*>(cuda_handler<kIndex>));
#endif
  handlers[kOperations[kIndex].name] = platforms;
}

template <size_t... kIndices>
nb::dict all_handlers(std::index_sequence<kIndices...>) {
  nb::dict handlers;
  (add_handlers<kIndices>(handlers), ...);
  return handlers;
}

}  // namespace

void bind_xla(nb::module_& module) {
  module.def("xla_handlers",
             [] { return all_handlers(std::make_index_sequence<std::size(kOperations)>()); });
}

}  // namespace jq
