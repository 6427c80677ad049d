#include "bindings/dlpack.h"

namespace jq {
namespace {

DType to_dtype(DLDataType type) {
  const auto is = [&](DLDataTypeCode code, int bits) {
    return type.code == code && type.bits == bits && type.lanes == 1;
  };
  if (is(kDLInt, 8)) return DType::kInt8;
  if (is(kDLFloat8_e4m3fn, 8)) return DType::kFp8;
  if (is(kDLInt, 32)) return DType::kInt32;
  if (is(kDLInt, 64)) return DType::kInt64;
  if (is(kDLFloat, 16)) return DType::kFloat16;
  if (is(kDLBfloat, 16)) return DType::kBfloat16;
  if (is(kDLFloat, 32)) return DType::kFloat32;
  return DType::kOther;
}

Status set_options(const Operation& operation, const nb::dict& values, Call& call) {
  for (const auto [key, value] : values) {
    std::string_view name;
    OptionValue option;
    if (!nb::try_cast(key, name)) throw nb::type_error("an option's name is no string");
    if (!nb::try_cast(value, option)) throw nb::type_error("an option is no string or number");
    JQ_TRY(set_option(operation, name, option, call));
  }
  return {};
}

}  // namespace

const Operation& find_operation(std::string_view name) {
  const auto found = std::ranges::find(operations(), name, &Operation::name);
  if (found == operations().end()) throw nb::value_error("unknown operation");
  return *found;
}

Call with_options(const Operation& operation, const nb::dict& options) {
  Call call;
  raise_if_error(with_name(operation, set_options(operation, options, call)));
  return call;
}

Bridge::Bridge(nb::type_object tensor_type) : tensor_type_(tensor_type) {
  const nb::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  api_ = static_cast<const DLPackExchangeAPI*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!api_) throw nb::python_error();
  if (api_->header.version.major != DLPACK_MAJOR_VERSION ||
      !api_->dltensor_from_py_object_no_sync) {
    throw nb::type_error("this framework's version of DLPack is not supported");
  }
}

void Bridge::run(std::string_view name, const nb::tuple& operands, const nb::dict& options) const {
  const Operation& operation = find_operation(name);
  Call call = with_options(operation, options);
  if (operands.size() > operation.operand_count()) throw nb::value_error("too many operands");
  std::optional<DLDevice> device;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].is_none()) continue;
    const size_t inputs = operation.inputs.size();
    const int slot = (i < inputs ? operation.inputs[i] : operation.outputs[i - inputs]).second;
    borrow(operands[i], call.operands[slot], device);
  }
  if (!device) throw nb::value_error("the call has no operands");
  launch(operation, call, *device);
}

void Bridge::borrow(nb::handle operand, std::optional<Array>& array,
                    std::optional<DLDevice>& device) const {
  if (!nb::isinstance(operand, tensor_type_)) throw nb::type_error("an operand is no tensor");
  DLTensor tensor;
  if (api_->dltensor_from_py_object_no_sync(operand.ptr(), &tensor)) throw nb::python_error();
  if (device && (device->device_type != tensor.device.device_type ||
                 device->device_id != tensor.device.device_id)) {
    throw nb::value_error("the operands are on different devices");
  }
  device = tensor.device;
  array = {static_cast<char*>(tensor.data) + tensor.byte_offset,
           to_dtype(tensor.dtype),
           {tensor.shape, size_t(tensor.ndim)},
           tensor.strides};
}

void Bridge::launch(const Operation& operation, const Call& call, DLDevice device) const {
  if (device.device_type != kDLCPU) return raise_if_error(run_on_gpu(operation, call, device));
  const nb::gil_scoped_release released;
  raise_if_error(jq::run(operation, call, cpu::CpuBackend(cpu::Threading::kOpenMp)));
}

Status Bridge::run_on_gpu([[maybe_unused]] const Operation& operation,
                          [[maybe_unused]] const Call& call,
                          [[maybe_unused]] DLDevice device) const {
#if JQ_WITH_CUDA
  if (device.device_type == kDLCUDA) {
    void* stream;
    if (api_->current_work_stream(kDLCUDA, device.device_id, &stream)) throw nb::python_error();
    cuda::DeviceScope scope;
    JQ_TRY(scope.enter(device.device_id));
    const cuda::CudaBackend backend(static_cast<cuda::Stream>(stream), cuda::Release::kAfterWait);
    return jq::run(operation, call, backend);
  }
#endif
  return invalid("this build of jaxquant has no kernels for the operands' device");
}

void bind_dlpack(nb::module_& module) {
  nb::class_<Bridge>(module, "Bridge").def(nb::init<nb::type_object>()).def("run", &Bridge::run);
  bind_replay(module);
}

}  // namespace jq
