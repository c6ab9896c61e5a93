#include "python/tensors.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "kernels/kernels.h"

namespace mixcomm {
namespace {

using nb::dlpack::dltensor;

// The start of DLPack's `DLPackExchangeAPI`, major version 1.
struct ExchangeApi {
  uint32_t major, minor;
  const void* older_api;
  const void* functions_unused_here[3];
  int (*view)(void* object, dltensor* out);
};

// Only exact types are read quickly: a subclass may keep its values anywhere.
struct TensorType {
  PyTypeObject* type;
  const ExchangeApi* api;
  PyObject *is_neg, *is_conj, *storage_offset, *untyped_storage;
};
std::vector<TensorType> tensor_types;
PyTypeObject* array_type = nullptr;

// `code` is a DLPack type code.
Scalar scalar_of(uint8_t code, size_t bits) {
  using enum Scalar;
  constexpr Scalar kByCodeAndWidth[][5] = {
      {Int8, Int16, Int32, Int64},
      {UInt8, UInt16, UInt32, UInt64},
      {Opaque, Float16, Float32, Float64},
      {},
      {Opaque, BFloat16},
      {Opaque, Opaque, Opaque, Complex64, Complex128},
      {Bool},
  };
  if (code >= std::size(kByCodeAndWidth) || !std::has_single_bit(bits) || bits < 8 || bits > 128) {
    return Opaque;
  }
  return kByCodeAndWidth[code][std::countr_zero(bits / 8)];
}

// What torch and NumPy call the other DLPack types.
std::string opaque_name(uint8_t code) {
  constexpr uint8_t kComplex = 5, kFirstFloat8 = 7;
  constexpr const char* kFloat8[] = {"e3m4",     "e4m3", "e4m3b11fnuz", "e4m3fn",
                                     "e4m3fnuz", "e5m2", "e5m2fnuz",    "e8m0fnu"};
  if (code == kComplex) return "complex32";
  const size_t index = code - kFirstFloat8;
  return index < std::size(kFloat8) ? std::string("float8_") + kFloat8[index]
                                    : std::to_string(code);
}

// `format` is the struct module's notation.
Scalar scalar_of(std::string_view format, size_t size) {
  using Code = nb::dlpack::dtype_code;
  const auto as = [&](Code code) { return scalar_of(static_cast<uint8_t>(code), size * 8); };
  if (format == "Zf" || format == "Zd") return as(Code::Complex);
  switch (format.size() == 1 ? format[0] : 0) {
      // clang-format off
    case 'e': case 'f': case 'd':                     return as(Code::Float);
    case 'b': case 'h': case 'i': case 'l': case 'q': return as(Code::Int);
    case 'B': case 'H': case 'I': case 'L': case 'Q': return as(Code::UInt);
    case '?':                                         return as(Code::Bool);
    default:                                          return Scalar::Opaque;
      // clang-format on
  }
}

bool answers_no(PyObject* method, PyObject* object) {
  PyObject* answer = PyObject_Vectorcall(method, &object, 1, nullptr);
  Py_XDECREF(answer);
  return answer == Py_False;
}

// The address of a view of freed storage, as FSDP leaves them, is its offset from null.
bool has_memory(const TensorType& type, PyObject* object, const Buffer& buffer) {
  constexpr uintptr_t kBeyondAnyOffset = uintptr_t{1} << 40;
  const auto address = reinterpret_cast<uintptr_t>(buffer.data);
  if (address >= kBeyondAnyOffset || buffer.count == 0) return true;
  const nb::object offset =
      nb::steal(PyObject_Vectorcall(type.storage_offset, &object, 1, nullptr));
  return offset.is_valid() && address > PyLong_AsSize_t(offset.ptr()) * buffer.dtype.size();
}

bool read_tensor(const TensorType& type, PyObject* object, Buffer& buffer) {
  dltensor view;
  if (type.api->view(object, &view) != 0) return false;
  const auto [kind, index] = view.device;
  const bool on_gpu = kind == nb::device::cuda::value || kind == nb::device::rocm::value;
  if ((kind != nb::device::cpu::value && !on_gpu) || view.dtype.lanes != 1) return false;
  int64_t count = 1;
  for (int axis = view.ndim - 1; axis >= 0; --axis) {
    if (view.strides && view.shape[axis] != 1 && view.strides[axis] != count) return false;
    count *= view.shape[axis];
  }
  const Scalar scalar = scalar_of(view.dtype.code, view.dtype.bits);
  if (scalar == Scalar::Opaque) return false;
  buffer.data = static_cast<std::byte*>(view.data) + view.byte_offset;
  buffer.count = count;
  buffer.device = on_gpu ? index : -1;
  buffer.dtype = DType(scalar);
  if (!has_memory(type, object, buffer)) return false;
  // DLPack has no word for these.
  return answers_no(type.is_neg, object) &&
         (scalar < Scalar::Complex64 || answers_no(type.is_conj, object));
}

bool read_array(PyObject* object, Buffer& buffer) {
  Py_buffer view;
  if (PyObject_GetBuffer(object, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) return false;
  const Scalar scalar = scalar_of(view.format, view.itemsize);
  buffer.data = static_cast<std::byte*>(view.buf);
  buffer.dtype = DType(scalar);
  buffer.count = view.len / buffer.dtype.size();
  buffer.readonly = view.readonly;
  PyBuffer_Release(&view);
  return scalar != Scalar::Opaque;
}

void read_tensors_quickly(nb::type_object type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return;
  const auto* api =
      static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (api->major != 1 || !api->view) return;
  tensor_types.push_back({reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr()), api,
                          nb::getattr(type, "is_neg").release().ptr(),
                          nb::getattr(type, "is_conj").release().ptr(),
                          nb::getattr(type, "storage_offset").release().ptr(),
                          nb::getattr(type, "untyped_storage").release().ptr()});
}

// DLPack's `DLManagedTensorVersioned` and `DLManagedTensor`.
struct VersionedExport {
  static constexpr uint64_t kReadOnly = 1, kCopied = 2;

  uint32_t major, minor;
  void *context, *deleter;
  uint64_t flags;
  dltensor view;
};
struct LegacyExport {
  dltensor view;
};

// The capsule stays unconsumed, so its own destructor ends the export.
Buffer from_dlpack(nb::capsule capsule) {
  Buffer buffer;
  const dltensor* view;
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")) {
    const auto* exported = static_cast<const VersionedExport*>(capsule.data("dltensor_versioned"));
    if (exported->major != 1) throw nb::buffer_error("its DLPack version is too new");
    buffer.readonly = exported->flags & (VersionedExport::kReadOnly | VersionedExport::kCopied);
    view = &exported->view;
  } else {
    view = &static_cast<const LegacyExport*>(capsule.data("dltensor"))->view;
  }
  const auto [code, bits, lanes] = view->dtype;
  if (bits * lanes % 8 != 0) throw nb::buffer_error("its elements are not whole bytes");
  const Scalar scalar = lanes == 1 ? scalar_of(code, bits) : Scalar::Opaque;
  buffer.dtype =
      scalar == Scalar::Opaque ? DType(opaque_name(code), bits * lanes / 8) : DType(scalar);
  buffer.data = static_cast<std::byte*>(view->data) + view->byte_offset;
  std::vector<int64_t> strides(view->ndim);
  for (int64_t axis = view->ndim - 1, dense = 1; axis >= 0; dense *= view->shape[axis--]) {
    strides[axis] = (view->strides ? view->strides[axis] : dense) * buffer.dtype.size();
  }
  buffer.set_layout({view->shape, strides.size()}, strides);
  buffer.owner = keep_alive(capsule);
  return buffer;
}

}  // namespace

bool read_plain_tensor(PyObject* object, Buffer& buffer) {
  return read_plain_tensor_anywhere(object, buffer) && buffer.device < 0;
}

bool read_plain_tensor_anywhere(PyObject* object, Buffer& buffer) {
  const auto known = std::ranges::find(tensor_types, Py_TYPE(object), &TensorType::type);
  const bool read = known != tensor_types.end()
                        ? read_tensor(*known, object, buffer)
                        : Py_TYPE(object) == array_type && read_array(object, buffer);
  if (!read) PyErr_Clear();
  return read;
}

std::shared_ptr<void> keep_memory_alive(nb::handle plain) {
  const auto known = std::ranges::find(tensor_types, Py_TYPE(plain.ptr()), &TensorType::type);
  if (known == tensor_types.end()) return keep_alive(plain);
  // The storage keeps the memory even if `tensor.data` is replaced during the call.
  return keep_alive(nb::make_tuple(plain, nb::handle(known->untyped_storage)(plain)));
}

void bind_tensors(nb::module_& module) {
  using namespace nb::literals;
  module.def("read_tensors_quickly", read_tensors_quickly);
  module.def("read_arrays_quickly", [](nb::type_object type) {
    array_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
  });

  nb::class_<Buffer>(module, "Buffer")
      .def(
          "__init__",
          [](Buffer* self, nb::handle owner, uintptr_t address, std::string_view dtype,
             uint32_t itemsize, std::vector<int64_t> shape, std::vector<int64_t> strides,
             bool readonly, bool negated, bool conjugated, int device) {
            Buffer& buffer = *new (self) Buffer;
            buffer.data = reinterpret_cast<std::byte*>(address);
            buffer.dtype = DType(dtype, itemsize);
            buffer.set_layout(shape, strides);
            buffer.readonly = readonly;
            buffer.device = device;
            buffer.negated = negated;
            buffer.conjugated = conjugated;
            buffer.owner = keep_alive(owner);
          },
          "owner"_a, "address"_a, "dtype"_a, "itemsize"_a, "shape"_a, "strides"_a,
          "readonly"_a = false, "negated"_a = false, "conjugated"_a = false, "device"_a = -1)
      .def_static("plain",
                  [](nb::handle object, nb::handle owner) -> std::optional<Buffer> {
                    Buffer buffer;
                    if (!read_plain_tensor(object.ptr(), buffer)) return std::nullopt;
                    buffer.owner = keep_alive(owner);
                    return buffer;
                  })
      .def_static("from_dlpack", from_dlpack)
      .def_ro("count", &Buffer::count)
      .def_ro("device", &Buffer::device)
      .def_prop_ro("owner",
                   [](const Buffer& buffer) { return nb::borrow(object_in(buffer.owner)); })
      .def("overlaps", &Buffer::overlaps)
      .def_ro("readonly", &Buffer::readonly)
      .def_prop_ro("dtype", [](const Buffer& buffer) { return buffer.dtype.name(); })
      .def_prop_ro("nbytes", &Buffer::bytes)
      .def("repeats_elements", &Buffer::repeats_elements)
      .def("can_reduce", [](const Buffer& buffer, std::string_view op) {
        const auto reduction = parse<Reduction>(kReductionNames, op);
        return kernels().find_reducer(buffer.dtype.scalar(), reduction) != nullptr;
      });
}

}  // namespace mixcomm
