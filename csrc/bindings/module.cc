// jaxquant._core. Its Python types are in jaxquant/_core.pyi.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "cpu/level.h"
#include "cpu/matmul/onednn.h"

namespace jq {
namespace {

nb::list cuda_devices() {
  nb::list devices;
#if JQ_WITH_CUDA
  for (const cuda::DeviceSummary& device : cuda::list_devices()) {
    devices.append(
        nb::make_tuple(device.name, device.capability, device.multiprocessors, device.kernels));
  }
#endif
  return devices;
}

#if JQ_WITH_CUDA
std::string cuda_matmul_plan(int device, int64_t m, int64_t n, int64_t k, bool fp8,
                             bool block_scaled, bool fast_accum) {
  if (m < 1 || n < 1 || k < 1) throw nb::value_error("M, N and K must be positive");
  const MatmulParams params = {.m = m,
                               .n = n,
                               .k = k,
                               .a = {.dtype = fp8 ? DType::kFp8 : DType::kInt8},
                               .block_scaled = block_scaled,
                               .fast_accum = fast_accum};
  cuda::DeviceScope scope;
  std::string plan;
  raise_if_error(scope.enter(device));
  raise_if_error(cuda::describe_matmul(params, plan));
  return plan;
}
#endif

}  // namespace
}  // namespace jq

NB_MODULE(_core, module) {
  using namespace nanobind::literals;
  // A framework may hold the bridge until after this module is torn down.
  nanobind::set_leak_warnings(false);

  nanobind::class_<jq::Operation>(module, "Operation")
      .def_ro("name", &jq::Operation::name)
      .def_ro("version", &jq::Operation::version)
      .def_ro("inputs", &jq::Operation::inputs)
      .def_ro("outputs", &jq::Operation::outputs)
      .def_ro("options", &jq::Operation::options)
      .def("xla_handlers", jq::xla_handlers);
  module.def("operations", jq::operations, nanobind::rv_policy::reference);
  module.def("xla_sequence_handlers", jq::xla_sequence_handlers);
  jq::bind_dlpack(module);
  module.def("cpu_kernels", jq::cpu::describe);
  module.def("cpu_levels", jq::cpu::level_names);
#if JQ_WITH_ONEDNN
  module.def("cached_onednn_primitives", jq::cpu::onednn::cached);
#endif
  module.def("cuda_devices", jq::cuda_devices);
#if JQ_WITH_CUDA
  module.attr("cuda_version") = JQ_CUDA_VERSION;
  module.def("cuda_launch_counts", [] {
    return std::pair(jq::cuda::launch_counts[0].load(), jq::cuda::launch_counts[1].load());
  });
  module.def("cuda_matmul_plan", jq::cuda_matmul_plan, "device"_a, "m"_a, "n"_a, "k"_a, "fp8"_a,
             "block_scaled"_a = false, "fast_accum"_a = false);
#else
  module.attr("cuda_version") = nanobind::none();
#endif
}
