// Reading a plain key (see `plain_selection.h`) without a `Work`, which would cost as much as a
// small read. What it declines with None, Python reads or raises.
#pragma once

#include "python/calls.h"
#include "run/cached_rows.h"

namespace h5fast {

class PlainReader {
 public:
  PlainReader(const py::object& index, py::dtype dtype, bool native_order, py::object check)
      : owner_(index),
        check_(std::move(check)),
        index_(index.cast<TypedIndex&>()),
        dtype_(std::move(dtype)),
        native_order_(native_order),
        has_whole_rows_(!index_.items.size && has_whole_rows(index_.part(0))),
        is_raw_(index_.part(0).layout->pipeline.skips_all(0)) {
    require(index_.items.size ? dtype_.kind() == 'O'
                              : dtype_.itemsize() == index_.item_size && is_plain(dtype_),
            "the type does not fit the array");
  }

  // Python's `reader[key]`. It is a slot of the type, since pybind11's dispatch would take as long.
  static PyObject* subscript(PyObject* self, PyObject* key) noexcept {
    try {
      return py::handle(self).cast<const PlainReader&>().cached_row(key).release().ptr();
    } catch (py::error_already_set& error) {
      return error.restore(), nullptr;
    } catch (const std::exception&) {
      Py_RETURN_NONE;  // `read` will meet it again, and report it
    }
  }

  py::object cached_row(const py::handle& key) const {
    int64_t row;
    if (index_.rank() == 1 || !tries_cache() || !plain_position(key, index_.shape[0], row))
      return py::none();
    // Reading a raw row costs so little that asking in vain for each would show.
    constexpr int kRawRowsATry = 8;
    if (is_raw_ && raw_misses_++ % kRawRowsATry) return py::none();
    if (!check_.is_none()) check_();
    py::array out = allocate({index_.shape.data() + 1, index_.shape.size() - 1});
    const auto to = static_cast<uint8_t*>(out.mutable_data());
    const Run rows[] = {{row, 1, 0}};
    if (!copy_cached_rows(index_, rows, native_order_, to)) return py::none();
    raw_misses_ = 0;
    return out;
  }

  py::object read(const py::handle& key, int threads) const {
    std::vector<Request> requests(1);
    py::object out = prepare(key, requests[0]);
    if (out.is_none() || copy_cached_batch(requests[0])) return out;
    return run(std::move(requests), threads) ? finished(out) : py::none();
  }

  py::object read_many(const py::list& keys, int threads) const {
    std::vector<Request> requests;
    py::list outs;
    for (const py::handle key : keys) {
      const py::object out = prepare(key, requests.emplace_back());
      if (out.is_none()) return out;
      outs.append(out);
    }
    if (!run(std::move(requests), threads)) return py::none();
    for (size_t i = 0; i < outs.size(); ++i) outs[i] = finished(outs[i]);
    return outs;
  }

  py::tuple request(const py::handle& key, const py::handle& out, bool native_order) const {
    if (!check_.is_none()) check_();
    return py::make_tuple(owner_, key, out, native_order || native_order_);
  }

 private:
  bool tries_cache() const {
    return has_whole_rows_ && (!is_raw_ || chunk_cache::keeps_raw(index_));
  }

  bool copy_cached_batch(const Request& request) const {
    // The GIL stays held, and more would be worth a job's threads.
    constexpr int64_t kMostBytes = 2 * kMiB;
    const Axis& rows = request.axes[0];
    if (rows.is_range || rows.count * rows.out_stride > kMostBytes || !tries_cache()) return false;
    for (int k = 1; k < index_.rank(); ++k) {
      const Axis& axis = request.axes[k];
      if (axis.count != index_.shape[k] || axis.step != 1) return false;
    }
    if (!check_.is_none()) check_();
    return copy_cached_rows(index_, rows.runs, native_order_, request.out);
  }

  static py::object finished(const py::object& out) {
    return py::reinterpret_borrow<py::array>(out).ndim() ? out : py::object(out[py::tuple()]);
  }

  // Not through pybind11's constructor, which builds two vectors.
  py::array allocate(std::span<const int64_t> shape) const {
    const auto& numpy = py::detail::npy_api::get();
    PyObject* made = numpy.PyArray_NewFromDescr_(
        numpy.PyArray_Type_, dtype_.inc_ref().ptr(), static_cast<int>(shape.size()),
        reinterpret_cast<const Py_intptr_t*>(shape.data()), nullptr, nullptr, 0, nullptr);
    if (!made) throw py::error_already_set();
    return py::reinterpret_steal<py::array>(made);
  }

  // Returns the output, or None.
  py::object prepare(const py::handle& key, Request& request) const {
    PlainSelection selection;
    if (!selection.parse(key, index_.shape)) return py::none();
    py::array out = allocate(selection.shape());
    request = selection.request(index_, out, native_order_);
    return out;
  }

  bool run(std::vector<Request> requests, int threads) const {
    if (!check_.is_none()) check_();
    count(counters.plain_reads, 1);
    OwningJob owner;
    owner.read(std::move(requests), threads).start(true);
    try {
      owner.wait(py::none());
    } catch (const Fault& fault) {
      if (fault.kind == Fault::Kind::kNotOurs || fault.kind == Fault::Kind::kUnverified)
        return false;
      throw;
    }
    return true;
  }

  py::object owner_, check_;
  const Index& index_;
  py::dtype dtype_;
  bool native_order_, has_whole_rows_, is_raw_;
  mutable uint8_t raw_misses_ = 0;  // the GIL guards it
};

}  // namespace h5fast
