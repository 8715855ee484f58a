// Parsing the usual keys without Python's parser, which would cost as much as a small read.
//
// A *plain* key is made of integers, slices, at most one ellipsis and at most one list of
// positions, and selects at least one element. All else is *declined*, wrong keys included, and
// Python then parses it or raises. So `_model/selection.py` alone decides what a key means and
// which error it gets.
//
// Only the exact types count. A subclass, such as bool or a masked array, means more than its
// numbers.
#pragma once

#include <pybind11/numpy.h>

#include "base/errors.h"
#include "plan/selection.h"

namespace h5fast {

namespace py = pybind11;

inline PyTypeObject* numpy_integer_type;  // set when the module is imported

// Getting the GIL back from a busy thread takes milliseconds, far more than planning this many
// runs.
constexpr int64_t kPlannedWithGil = 20'000;

inline bool is_plain_integer(PyObject* entry) {
  return PyLong_CheckExact(entry) || PyObject_TypeCheck(entry, numpy_integer_type);
}

inline bool plain_position(const py::handle& entry, int64_t length, int64_t& found) {
  if (!is_plain_integer(entry.ptr())) return false;
  int overflow = 0;
  found = PyLong_AsLongLongAndOverflow(entry.ptr(), &overflow);
  if (found == -1 && PyErr_Occurred()) return PyErr_Clear(), false;
  if (found < 0) found += length;
  return !overflow && found >= 0 && found < length;
}

class PlainSelection {
 public:
  // Returns false if it declines.
  bool parse(const py::handle& key, std::span<const int64_t> lengths) {
    PyObject* lone = key.ptr();
    std::span<PyObject*> entries(&lone, 1);
    if (PyTuple_CheckExact(lone)) entries = items(lone);
    const auto ellipses = std::ranges::count(entries, Py_Ellipsis);
    const auto spare = std::ssize(lengths) - std::ssize(entries) + ellipses;
    if (ellipses > 1 || spare < 0 || lengths.empty() || lengths.size() > kMostAxes) return false;

    axes_.resize(lengths.size());
    size_t k = 0;
    const auto take_whole = [&](size_t end) {
      for (; k < end; ++k) shape_[kept_++] = axes_[k].count = lengths[k];
    };
    for (size_t i = 0; i < entries.size(); ++i) {
      if (entries[i] == Py_Ellipsis) {
        take_whole(k + spare);
      } else if (plain_position(entries[i], lengths[k], axes_[k].start)) {
        axes_[k++].count = 1;
      } else {
        if (!slice(entries[i], lengths[k], axes_[k])) {
          if (list_entry_ >= 0 || !list(entries[i], lengths[k], axes_[k])) return false;
          list_entry_ = static_cast<py::ssize_t>(i);
        }
        shape_[kept_++] = axes_[k++].count;
      }
    }
    take_whole(lengths.size());
    return std::ranges::find(shape(), 0) == shape().end();
  }

  // Of the result.
  std::span<const int64_t> shape() const { return {shape_, kept_}; }

  // The key that was parsed, with a copy of its list, the only part of it that can change.
  py::object frozen(const py::handle& key) const {
    if (list_entry_ < 0) return py::reinterpret_borrow<py::object>(key);
    const py::list entries =
        PyTuple_CheckExact(key.ptr()) ? key.cast<py::object>() : py::make_tuple(key);
    const py::object positions = entries[list_entry_];
    entries[list_entry_] =
        is_sequence(positions.ptr()) ? py::tuple(positions) : positions.attr("copy")();
    return py::tuple(entries);
  }

  // `out` takes whole elements in C order, whatever its own shape. It uses up the selection.
  Request request(const Index& index, py::array& out, bool native_order) {
    Request made{&index, std::move(axes_), static_cast<uint8_t*>(out.mutable_data())};
    made.native_order = native_order;
    int64_t stride = made.byte_count = index.items.size ? sizeof(PyObject*) : index.item_size;
    for (auto axis = made.axes.rbegin(); axis != made.axes.rend(); ++axis) {
      axis->out_length = axis->count;
      axis->out_stride = stride;
      stride = checked_product(stride, axis->count);
    }
    require(stride == out.nbytes() && out.flags() & py::array::c_style,
            "a selection does not fit its output");
    return made;
  }

 private:
  static bool is_sequence(PyObject* x) { return PyList_CheckExact(x) || PyTuple_CheckExact(x); }

  static std::span<PyObject*> items(PyObject* sequence) {
    return {PySequence_Fast_ITEMS(sequence), static_cast<size_t>(Py_SIZE(sequence))};
  }

  static bool slice(PyObject* entry, int64_t length, Axis& axis) {
    if (!PySlice_Check(entry)) return false;
    const auto* given = reinterpret_cast<PySliceObject*>(entry);
    for (PyObject* part : {given->start, given->stop, given->step}) {
      if (part != Py_None && !is_plain_integer(part)) return false;
    }
    Py_ssize_t start, stop, step;
    if (PySlice_Unpack(entry, &start, &stop, &step) < 0) return PyErr_Clear(), false;
    axis.count = PySlice_AdjustIndices(length, &start, &stop, step);
    axis.start = start;
    axis.step = step;
    return true;
  }

  static bool list(PyObject* entry, int64_t length, Axis& axis) {
    using Positions = py::array_t<int64_t, py::array::c_style>;
    const auto take = [&](auto given, auto position) {
      axis.is_range = false;
      axis.count = std::ssize(given);
      if (axis.count > kPlannedWithGil) return false;
      axis.runs.reserve(given.size());
      for (int64_t place = 0, found; place < axis.count; ++place) {
        if (!position(given[place], found)) return false;
        axis.runs.push_back({found, 1, place});
      }
      return true;
    };
    if (is_sequence(entry)) {
      // Not NumPy's integers: a mixture of their types can make floats, which Python refuses.
      return take(items(entry), [&](PyObject* each, int64_t& found) {
        return PyLong_CheckExact(each) && plain_position(each, length, found);
      });
    }
    if (!Py_IS_TYPE(entry, py::detail::npy_api::get().PyArray_Type_) || !Positions::check_(entry))
      return false;
    const auto array = py::reinterpret_borrow<Positions>(entry);
    return array.ndim() == 1 &&
           take(std::span(array.data(), array.size()), [&](int64_t each, int64_t& found) {
             found = each < 0 ? each + length : each;
             return found >= 0 && found < length;
           });
  }

  std::vector<Axis> axes_;
  int64_t shape_[kMostAxes];
  size_t kept_ = 0;
  py::ssize_t list_entry_ = -1;
};

// A key that means the same and cannot change, and the shape of its result; or None.
inline py::object plain_key(const py::handle& key, const py::tuple& array_shape) {
  int64_t lengths[kMostAxes];
  const size_t rank = array_shape.size();
  if (rank > kMostAxes) return py::none();
  for (size_t k = 0; k < rank; ++k) {
    lengths[k] = PyLong_AsLongLong(PyTuple_GET_ITEM(array_shape.ptr(), k));
    if (lengths[k] < 0) return PyErr_Clear(), py::none();
  }
  PlainSelection selection;
  if (!selection.parse(key, {lengths, rank})) return py::none();
  py::tuple shape(selection.shape().size());
  for (size_t k = 0; k < shape.size(); ++k) shape[k] = py::int_(selection.shape()[k]);
  return py::make_tuple(selection.frozen(key), shape);
}

}  // namespace h5fast
