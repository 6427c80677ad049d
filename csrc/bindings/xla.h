// What the XLA FFI handlers share.
#pragma once

#include "bindings/bindings.h"
#include "xla/ffi/api/ffi.h"

namespace jq {

namespace ffi = xla::ffi;

Array to_array(const ffi::AnyBuffer& buffer);
ffi::Error to_error(const Status& status);

// XLA has no optional buffers: bit i of the attribute `present` says that operand i is passed.
// The other attributes are options.
Status read_attributes(const Operation& operation, const ffi::Dictionary& attributes, Call& call,
                       int64_t& present);

// `handle` takes a back end, the inputs, the results and the attributes.
template <class Handle>
const ffi::Ffi* bind_cpu(Handle handle) {
  const auto run = [handle](auto... call) {
    return to_error(handle(cpu::CpuBackend(cpu::Threading::kOwnPool), call...));
  };
  return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs().To(run).release();
}

#if JQ_WITH_CUDA
template <class Handle>
const ffi::Ffi* bind_cuda(Handle handle) {
  const auto run = [handle](cuda::Stream stream, auto... call) {
    return to_error(handle(cuda::CudaBackend(stream, cuda::Release::kAtEnd), call...));
  };
  auto with_stream = ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cuda::Stream>>();
  auto binding = std::move(with_stream).RemainingArgs().RemainingRets().Attrs();
  return binding.To(run, {ffi::Traits::kCmdBufferCompatible}).release();
}
#endif

}  // namespace jq
