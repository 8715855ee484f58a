// A read-only file driver for h5py's libhdf5, behind which stand Python objects.
//
// h5py's own driver for file objects ignores the names that HDF5 asks for, so a link to another
// file leads back into the same one. Here each open file is an *opening*: see `_hdf5/opening.py`.
// HDF5 hands it on to the files that it links to, and it decides what their names mean.
//
// HDF5 overlooks many failures: a virtual source that cannot be opened reads as fill values. So
// what an opening raises is kept as the thread's *trouble*. Every later call of the driver on that
// thread fails, until `take_trouble` has handed it to Python.
#pragma once

#include "python/convert.h"

namespace h5fast::driver {

constexpr const char* kTrouble = "h5fast trouble";

inline py::object take_trouble() {
  const auto state = py::reinterpret_borrow<py::dict>(PyThreadState_GetDict());
  return state.empty() ? py::none() : state.attr("pop")(kTrouble, py::none());
}

// Whether it ran without trouble. HDF5 closes its last files after Python has ended.
inline bool with_python(auto&& work) {
  if (!Py_IsInitialized()) return false;
  const py::gil_scoped_acquire gil;
  const py::error_scope earlier_error;
  PyObject* const state = PyThreadState_GetDict();
  if (PyDict_GetItemString(state, kTrouble)) return false;
  try {
    work();
    return true;
  } catch (const py::error_already_set& error) {
    if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
    PyDict_SetItemString(state, kTrouble, error.value().ptr());
  } catch (const std::exception&) {
  }
  return false;
}

inline void* shared(const void* opening) {
  const py::gil_scoped_acquire gil;
  return Py_NewRef(static_cast<PyObject*>(const_cast<void*>(opening)));
}

inline int release(void* opening) {
  if (!Py_IsInitialized()) return 0;
  const py::gil_scoped_acquire gil;
  Py_DECREF(static_cast<PyObject*>(opening));
  return 0;
}

struct File {
  uint64_t of_hdf5[32] = {};  // room for `H5FD_t`, which HDF5 fills in
  PyObject* opening = nullptr;
  uint64_t size = 0, end_of_addresses = 0;
};

inline const void* (*info_of_access_list)(int64_t);  // H5Pget_driver_info

inline File* open(const char* name, unsigned flags, int64_t access_list, uint64_t) {
  constexpr unsigned kReadWrite = 1;
  const void* const holder = info_of_access_list(access_list);
  if (!holder || flags & kReadWrite) return nullptr;
  File* file = nullptr;
  with_python([&] {
    py::object opening =
        py::handle(static_cast<PyObject*>(const_cast<void*>(holder))).attr("open")(py::bytes(name));
    if (opening.is_none()) return;
    file = new File{.size = opening.attr("size").cast<uint64_t>()};
    file->opening = opening.release().ptr();
  });
  return file;
}

inline int close(File* file) {
  release(file->opening);
  delete file;
  return 0;
}

inline int read(File* file, int kind, int64_t, uint64_t offset, size_t size, uint8_t* to) {
  constexpr int kRawData = 3;
  const bool has_read = with_python([&] {
    const py::bytes got = py::handle(file->opening).attr("read")(offset, size, kind == kRawData);
    const auto bytes = std::string_view(got).substr(0, size);
    // As in HDF5's own drivers, zeros lie past the end.
    std::fill(std::ranges::copy(bytes, to).out, to + size, 0);
  });
  return has_read ? 0 : -1;
}

// `H5FD_class_t` in its version 1, that of HDF5 1.14 and 2. HDF5 refuses a version it lacks.
struct Definition {
  using Unused = void*;

  unsigned version = 1;
  int number = 485;  // of those that are not HDF5's own
  const char* name = "h5fast";
  uint64_t last_address = INT64_MAX;
  int close_degree = 1;  // weak
  Unused terminate_and_superblock[4] = {};
  size_t info_size = sizeof(PyObject*);
  void* (*get_info)(File*) = [](File* file) { return shared(file->opening); };
  void* (*copy_info)(const void*) = shared;
  int (*free_info)(void*) = release;
  Unused transfer_info[3] = {};
  decltype(&open) open_file = open;
  decltype(&close) close_file = close;
  Unused compare_to_free[5] = {};
  uint64_t (*get_end_of_addresses)(File*, int) = [](File* f, int) { return f->end_of_addresses; };
  int (*set_end_of_addresses)(File*, int, uint64_t) = [](File* file, int, uint64_t end) {
    file->end_of_addresses = end;
    return 0;
  };
  uint64_t (*get_size)(File*, int) = [](File* file, int) { return file->size; };
  Unused get_handle = nullptr;
  decltype(&read) read_file = read;
  int (*write_file)(File*, int, int64_t, uint64_t, size_t, const void*) =
      [](File*, int, int64_t, uint64_t, size_t, const void*) { return -1; };
  Unused vectors_to_control[10] = {};
  int free_lists[7] = {};
};

// The address to give to `H5FDregister`.
inline uintptr_t definition(uintptr_t get_driver_info) {
  static const Definition ours;
  info_of_access_list = reinterpret_cast<decltype(info_of_access_list)>(get_driver_info);
  return reinterpret_cast<uintptr_t>(&ours);
}

}  // namespace h5fast::driver
