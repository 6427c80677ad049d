// The DLPack adapter: runs an operation on the tensors of any framework that offers DLPack's C
// exchange interface, on that framework's current stream.
#include <dlpack/dlpack.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "bindings/bindings.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace jq {
namespace {

namespace nb = nanobind;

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

const Operation& find_operation(std::string_view name) {
  const auto found = std::ranges::find(kOperations, name, &Operation::name);
  if (found == std::end(kOperations)) throw nb::value_error("unknown operation");
  return *found;
}

Options to_options(const nb::dict& values) {
  Options options;
  for (const auto [key, value] : values) {
    std::string_view name, text;
    int64_t integer;
    double real;
    if (!nb::try_cast(key, name)) throw nb::type_error("an option's name is no string");
    if (nb::try_cast(value, text)) {
      options.add(name, text);
    } else if (nb::isinstance<nb::float_>(value) && nb::try_cast(value, real)) {
      options.add(name, real);
    } else if (nb::try_cast(value, integer)) {
      options.add(name, integer);
    } else {
      throw nb::type_error("an option is no string, float or 64-bit integer");
    }
  }
  return options;
}

class Bridge {
 public:
  explicit Bridge(nb::type_object tensor_type) : tensor_type_(tensor_type) {
    const nb::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
    api_ = static_cast<const DLPackExchangeAPI*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (!api_) throw nb::python_error();
    if (api_->header.version.major != DLPACK_MAJOR_VERSION ||
        !api_->dltensor_from_py_object_no_sync) {
      throw nb::type_error("this framework's version of DLPack is not supported");
    }
  }

  void run(std::string_view name, const nb::tuple& operands, const nb::dict& options) const {
    const Operation& operation = find_operation(name);
    Call call{.options = to_options(options)};
    const DLDevice device = borrow(operands, call);
    raise_if_error(device.device_type == kDLCPU ? run_on_cpu(operation, call)
                                                : run_on_gpu(operation, call, device));
  }

 private:
  // Points `call` at the tensors' memory, and returns the device that they share.
  DLDevice borrow(const nb::tuple& operands, Call& call) const {
    if (operands.size() > Call::kMaxOperands) throw nb::value_error("too many operands");
    std::optional<DLDevice> device;
    for (size_t slot = 0; slot < operands.size(); ++slot) {
      const nb::handle operand = operands[slot];
      if (operand.is_none()) continue;
      if (!nb::isinstance(operand, tensor_type_)) throw nb::type_error("an operand is no tensor");
      DLTensor tensor;
      if (api_->dltensor_from_py_object_no_sync(operand.ptr(), &tensor)) throw nb::python_error();
      if (device && (device->device_type != tensor.device.device_type ||
                     device->device_id != tensor.device.device_id)) {
        throw nb::value_error("the operands are on different devices");
      }
      device = tensor.device;
      call.operands[slot] = {static_cast<char*>(tensor.data) + tensor.byte_offset,
                             to_dtype(tensor.dtype),
                             {tensor.shape, size_t(tensor.ndim)},
                             tensor.strides};
    }
    if (!device) throw nb::value_error("the call has no operands");
    return *device;
  }

  static Status run_on_cpu(const Operation& operation, const Call& call) {
    const nb::gil_scoped_release released;
    return jq::run(operation, call, cpu::CpuBackend(cpu::Threading::kOpenMp));
  }

  Status run_on_gpu([[maybe_unused]] const Operation& operation, [[maybe_unused]] const Call& call,
                    [[maybe_unused]] DLDevice device) const {
#if JQ_WITH_CUDA
    if (device.device_type == kDLCUDA) {
      void* stream;
      if (api_->current_work_stream(kDLCUDA, device.device_id, &stream)) throw nb::python_error();
      cuda::DeviceScope scope;
      JQ_TRY(scope.enter(device.device_id));
      return jq::run(operation, call, cuda::CudaBackend(static_cast<cuda::Stream>(stream)));
    }
#endif
    return invalid("this build of jaxquant has no kernels for the operands' device");
  }

  nb::type_object tensor_type_;
  const DLPackExchangeAPI* api_;
};

}  // namespace

void bind_dlpack(nb::module_& module) {
  nb::class_<Bridge>(module, "Bridge").def(nb::init<nb::type_object>()).def("run", &Bridge::run);
}

}  // namespace jq
