// Variable-length values as the objects that h5py makes of them: `bytes`, or arrays of one axis.
#pragma once

#include "heap/heap_read.h"
#include "python/convert.h"

namespace h5fast {

// h5py takes a string for a C string, which ends at its first NUL.
inline PyObject* make_string(const HeapRead::Value& value) {
  const auto text = reinterpret_cast<const char*>(value.content);
  return PyBytes_FromStringAndSize(text, text ? strnlen(text, value.count) : 0);
}

// NumPy frees memory that an array owns with `free`, unless it made that memory itself.
inline PyObject* make_sequence(const HeapRead::Value& value) {
  using Numpy = py::detail::npy_api;
  const Numpy& numpy = Numpy::get();
  const py::object& dtype = static_cast<const TypedIndex&>(value.index).item_type;
  const auto count = static_cast<Py_intptr_t>(value.count);
  PyObject* array = numpy.PyArray_NewFromDescr_(
      numpy.PyArray_Type_, dtype.inc_ref().ptr(), 1, &count, nullptr, value.content,
      value.content ? Numpy::NPY_ARRAY_WRITEABLE_ : 0, nullptr);
  if (!array) return nullptr;
  py::detail::array_proxy(array)->flags |= Numpy::NPY_ARRAY_OWNDATA_;
  value.content = nullptr;
  return array;
}

// Puts them into the outputs. It needs the GIL, and runs signal handlers now and then.
inline void make_objects(HeapRead& read) {
  uint16_t made = 0;
  read.hand_over([&](const HeapRead::Value& value) {
    if (!++made && PyErr_CheckSignals()) throw py::error_already_set();
    PyObject* object = value.index.items.are_characters ? make_string(value) : make_sequence(value);
    if (!object) throw py::error_already_set();
    // A place in a packed record need not be aligned.
    PyObject* before;
    std::memcpy(&before, value.place, sizeof before);
    std::memcpy(value.place, &object, sizeof object);
    Py_XDECREF(before);
  });
}

}  // namespace h5fast
