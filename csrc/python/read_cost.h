// What h5py would spend on a read, by the model of `_accelerate/gauge.py`.
//
// `accelerate` asks before every read. h5py's smallest reads take 4 microseconds, and going through
// their keys in Python would add a third to that. A key is not checked: a wrong one gets any
// answer, and is left to h5py later.
#pragma once

#include "python/plain_selection.h"

namespace h5fast {

struct ReadCost {
  std::vector<std::pair<int64_t, int64_t>> axes;  // the length, and the side of a chunk
  double item_cost, listed_cost, chunk_cost;
  // Chunks cost nothing if h5py's cache holds so many, and fewer than so many items are wanted of
  // each: such a read is likely to be one of several on the same chunks.
  double cached_chunks, few_items;
  double least;

  // Python's `cost[key]`, which is None below `least`. It is a slot, as in `PlainReader`.
  static PyObject* subscript(PyObject* self, PyObject* key) noexcept {
    try {
      const ReadCost& model = py::handle(self).cast<const ReadCost&>();
      if (const double cost = model.of(key); cost >= model.least) return PyFloat_FromDouble(cost);
    } catch (py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) return error.restore(), nullptr;
    } catch (const std::exception&) {
    }
    Py_RETURN_NONE;
  }

  // Negative if it selects nothing, or is not understood.
  double of(PyObject* key) const {
    const bool is_tuple = PyTuple_CheckExact(key);
    const int64_t given = is_tuple ? PyTuple_GET_SIZE(key) : 1, rank = std::ssize(axes);
    double items = 1, chunks = 1, listed = 0;
    int64_t axis = 0;
    const auto take = [&](int64_t count, int64_t first, int64_t last) {
      const int64_t side = axes[axis++].second;
      items *= static_cast<double>(count);
      chunks *= static_cast<double>(std::min(count, last / side - first / side + 1));
    };
    const auto take_whole_up_to = [&](int64_t end) {
      while (axis < end) take(axes[axis].first, 0, axes[axis].first - 1);
    };
    for (int64_t k = 0; k < given; ++k) {
      const py::handle entry = is_tuple ? PyTuple_GET_ITEM(key, k) : key;
      if (entry.ptr() == Py_Ellipsis) {
        take_whole_up_to(rank - (given - k - 1));
        continue;
      }
      if (axis == rank) return -1;
      const int64_t length = axes[axis].first;
      if (PySlice_Check(entry.ptr())) {
        Py_ssize_t start, stop, step;
        if (PySlice_Unpack(entry.ptr(), &start, &stop, &step) < 0) throw py::error_already_set();
        const int64_t count = PySlice_AdjustIndices(length, &start, &stop, step);
        if (count == 0 || step < 0) return -1;
        take(count, start, start + (count - 1) * step);
      } else if (PyLong_Check(entry.ptr()) || PyObject_TypeCheck(entry.ptr(), numpy_integer_type)) {
        ++axis;
      } else if (PyList_CheckExact(entry.ptr()) || py::isinstance<py::array>(entry)) {
        const int64_t count = positions_in(entry);
        listed = static_cast<double>(count);
        take(count, 0, length - 1);
      } else if (py::hasattr(entry, "block")) {  // h5py's MultiBlockSlice
        const auto blocks = entry.attr("indices")(length).cast<std::array<int64_t, 4>>();
        take(blocks[2] * blocks[3], 0, length - 1);
      } else {
        return -1;
      }
    }
    take_whole_up_to(rank);
    const bool may_be_cached = chunks <= cached_chunks && items < chunks * few_items;
    const double cost = items * item_cost + listed * listed_cost;
    return items == 0 ? -1 : may_be_cached ? cost : cost + chunks * chunk_cost;
  }

  static int64_t positions_in(const py::handle& list) {
    const bool is_mask = py::isinstance<py::array>(list) &&
                         py::reinterpret_borrow<py::array>(list).dtype().kind() == 'b';
    if (!is_mask) return static_cast<int64_t>(py::len(list));
    return py::module_::import("numpy").attr("count_nonzero")(list).cast<int64_t>();
  }
};

}  // namespace h5fast
