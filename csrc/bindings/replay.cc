// The native half of jaxquant/_api/torch_replay.py. In Python, looking at four tensors and
// allocating scratch cost the host more than the launch does.
#include <nanobind/stl/string_view.h>

#include <memory>

#include "bindings/dlpack.h"

namespace jq {
namespace {

namespace nb = nanobind;

class Signature {
 public:
  Signature(const Bridge& bridge, nb::tuple plain_types)
      : bridge_(bridge), plain_types_(plain_types) {}

  nb::object operator()(const nb::tuple& tensors) const {
    std::vector<int64_t> words;
    words.reserve(64);
    for (const nb::handle tensor : tensors) {
      words.push_back(tensor.is_none());
      if (!tensor.is_none() && !describe(tensor, words)) return nb::none();
    }
    return nb::bytes(words.data(), words.size() * sizeof(int64_t));
  }

 private:
  bool is_plain(nb::handle tensor) const {
    for (const nb::handle type : plain_types_) {
      if (tensor.type().is(type)) return true;
    }
    return false;
  }

  bool describe(nb::handle tensor, std::vector<int64_t>& words) const {
    if (!is_plain(tensor)) return false;
    DLTensor t;
    if (bridge_.api().dltensor_from_py_object_no_sync(tensor.ptr(), &t)) {
      PyErr_Clear();  // a meta or sparse tensor, say
      return false;
    }
    if (!t.data || !t.strides || tensor.attr(is_neg_)().is(Py_True)) return false;
    const int64_t address = reinterpret_cast<intptr_t>(t.data) + t.byte_offset;
    words.insert(words.end(),
                 {t.ndim, t.dtype.code, t.dtype.bits, t.dtype.lanes, t.device.device_type,
                  t.device.device_id, address % kOperandAlignment,
                  nb::object(tensor.attr(requires_grad_)).is(Py_True)});
    words.insert(words.end(), t.shape, t.shape + t.ndim);
    words.insert(words.end(), t.strides, t.strides + t.ndim);
    return true;
  }

  Bridge bridge_;
  nb::tuple plain_types_;
  nb::object is_neg_ = nb::steal(PyUnicode_InternFromString("is_neg"));
  nb::object requires_grad_ = nb::steal(PyUnicode_InternFromString("requires_grad"));
};

class Replay {
 public:
  Replay(const Bridge& bridge, std::string_view name, nb::dict options, const nb::tuple& inputs,
         nb::object make_result, const nb::tuple& scratch)
      : bridge_(bridge),
        operation_(find_operation(name)),
        options_(nb::cast<nb::dict>(options.attr("copy")())),
        blank_(with_options(operation_, options_)),
        make_result_(make_result) {
    if (inputs.size() != operation_.inputs.size() || scratch.size() >= operation_.outputs.size()) {
      throw nb::value_error("the operands do not fit the operation");
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].is_none()) continue;
      inputs_.push_back({operation_.inputs[i].second, nb::cast<size_t>(inputs[i])});
    }
    for (size_t i = 0; i < scratch.size(); ++i) {
      if (!scratch[i].is_none()) add_scratch(operation_.outputs[1 + i].second, scratch[i]);
    }
  }

  nb::object operator()(const nb::tuple& tensors) const {
    Call call = blank_;
    std::optional<DLDevice> device;
    const nb::object result = make_result_();
    bridge_.borrow(result, call.operands[operation_.outputs[0].second], device);
    for (const auto [slot, position] : inputs_) {
      if (position >= tensors.size()) throw nb::value_error("too few tensors");
      bridge_.borrow(tensors[position], call.operands[slot], device);
    }
    // The framework's allocator reuses this memory only after the stream's earlier work.
    const Memory memory = scratch_.empty() ? nullptr : allocate(*device);
    for (const Scratch& each : scratch_) {
      if (!memory) return nb::none();
      char* const start =
          static_cast<char*>(memory->dl_tensor.data) + memory->dl_tensor.byte_offset;
      call.operands[each.slot] = {start + each.offset, each.dtype, each.shape, nullptr};
    }
    bridge_.launch(operation_, call, *device);
    return result;
  }

 private:
  static constexpr int64_t kScratchAlignment = 256;

  struct Input {
    int slot;
    size_t position;
  };

  struct Scratch {
    int slot;
    int64_t offset;
    DType dtype;
    std::vector<int64_t> shape;
  };

  struct Free {
    void operator()(DLManagedTensorVersioned* tensor) const { tensor->deleter(tensor); }
  };
  using Memory = std::unique_ptr<DLManagedTensorVersioned, Free>;

  void add_scratch(int slot, nb::handle example) {
    std::optional<Array> array;
    std::optional<DLDevice> device;
    bridge_.borrow(example, array, device);
    scratch_.push_back(
        {slot, scratch_bytes_, array->dtype, {array->shape.begin(), array->shape.end()}});
    scratch_bytes_ += round_up(nb::cast<int64_t>(example.attr("nbytes")), kScratchAlignment);
  }

  // One allocation for all the scratch arrays, or null.
  Memory allocate(DLDevice device) const {
    int64_t bytes = scratch_bytes_;
    DLTensor prototype = {.device = device, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &bytes};
    DLManagedTensorVersioned* tensor;
    const auto ignore_error = [](void*, const char*, const char*) {};
    const bool failed =
        bridge_.api().managed_tensor_allocator(&prototype, &tensor, nullptr, ignore_error);
    return Memory(failed ? nullptr : tensor);
  }

  Bridge bridge_;
  const Operation& operation_;
  nb::dict options_;  // whose strings `blank_` borrows
  Call blank_;
  nb::object make_result_;
  std::vector<Input> inputs_;
  std::vector<Scratch> scratch_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace

void bind_replay(nb::module_& module) {
  nb::class_<Signature>(module, "Signature")
      .def(nb::init<const Bridge&, nb::tuple>())
      .def("__call__", &Signature::operator());
  nb::class_<Replay>(module, "Replay")
      .def(nb::init<const Bridge&, std::string_view, nb::dict, const nb::tuple&, nb::object,
                    const nb::tuple&>())
      .def("__call__", &Replay::operator());
}

}  // namespace jq
