// From Python's values to the core's, and a Fault back to Python's exception.
//
// Arrays are viewed where they lie, never copied, so whoever keeps a view must keep the array too.
// Nothing that Python passes is trusted: what does not fit raises ValueError here or in the core.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "base/errors.h"
#include "plan/selection.h"
#include "python/plain_selection.h"
#include "run/chunk_cache.h"
#include "storage/local.h"
#include "storage/remote.h"

namespace h5fast {

namespace py = pybind11;

template <class Record>
std::span<Record> records(const py::array& array) {
  require(
      array.ndim() == 1 && array.itemsize() == sizeof(Record) &&
          array.flags() & py::array::c_style &&
          (array.size() == 0 || reinterpret_cast<uintptr_t>(array.data()) % alignof(Record) == 0),
      "a table must be a contiguous, aligned array of the right records");
  return {static_cast<Record*>(const_cast<void*>(array.data())), static_cast<size_t>(array.size())};
}

constexpr uint64_t kHoldsObjects = 1;  // a flag of NumPy's types

// Whether an array of this type has just the axes that it is given, and holds bytes alone.
inline bool is_plain(const py::dtype& dtype) {
  return !(dtype.flags() & kHoldsObjects) && dtype.attr("subdtype").is_none();
}

inline void require_writable_values(const py::array& array) {
  require(array.writeable(), "the output is read-only");
  require(!(array.dtype().flags() & kHoldsObjects), "the output holds Python objects");
}

// As `make_shared`. The files' large cached chunk is released with them.
template <class Derived>
std::shared_ptr<Derived> make_files(auto&&... arguments) {
  return {new Derived(std::forward<decltype(arguments)>(arguments)...), [](Derived* files) {
            chunk_cache::release_large_chunk(*files);
            delete files;
          }};
}

inline std::shared_ptr<LocalFiles> make_local_files(std::string folder, const py::array& paths,
                                                    const py::array& entries, const py::array& seen,
                                                    int64_t indexed_ns) {
  require_writable_values(seen);
  return make_files<LocalFiles>(std::move(folder), records<uint8_t>(paths),
                                records<FileEntry>(entries), records<FileSeen>(seen), indexed_ns);
}

inline Bytes view_of(std::string_view bytes) {
  return {reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
}

inline std::shared_ptr<RemoteFiles> make_remote_files(std::string folder, const py::array& paths,
                                                      const py::array& entries,
                                                      const py::object& owner, uint64_t access,
                                                      const py::tuple& contents) {
  std::vector<Bytes> viewed;
  for (const py::handle each : contents) viewed.push_back(view_of(each.cast<py::bytes>()));
  return make_files<RemoteFiles>(std::move(folder), records<uint8_t>(paths),
                                 records<FileEntry>(entries),
                                 reinterpret_cast<intptr_t>(owner.ptr()), access, viewed);
}

using Filters = std::vector<std::pair<int, std::vector<uint32_t>>>;

inline Pipeline make_pipeline(const Filters& filters) {
  std::vector<Filter> pipeline;
  for (const auto& [id, parameters] : filters) pipeline.push_back({find_codec(id), parameters});
  return Pipeline(std::move(pipeline));
}

using LayoutTuple = std::tuple<std::optional<std::vector<int64_t>>, Filters, std::string,
                               std::vector<std::tuple<int, int64_t, int64_t, int64_t>>,
                               std::optional<std::tuple<int64_t, int, int>>>;

inline Layout make_layout(const std::optional<LayoutTuple>& description) {
  Layout layout;
  layout.native = description.has_value();
  if (!layout.native) return layout;
  const auto& [chunk, filters, fill, fixups, heap] = *description;
  if (heap) layout.heap = {std::get<0>(*heap), std::get<1>(*heap), std::get<2>(*heap)};
  layout.contiguous = !chunk;
  if (chunk) layout.chunk = *chunk;
  layout.pipeline = make_pipeline(filters);
  layout.fill.assign(fill.begin(), fill.end());
  for (const auto& [kind, offset, size, count] : fixups) {
    require(kind >= 0 && kind < Fixup::kKinds, "unknown fixup");
    layout.fixups.push_back({static_cast<Fixup::Kind>(kind), offset, size, count});
  }
  return layout;
}

// Every Index that Python holds is one of these.
struct TypedIndex : Index {
  using Index::Index;
  py::object item_type;  // of variable-length values: `bytes`, or the type of their arrays
};

inline Items make_items(const py::object& type) {
  if (type.is_none()) return {};
  if (type.is(py::type::of(py::bytes()))) return {1, true};
  require(py::isinstance<py::dtype>(type), "items are `bytes`, or have a NumPy type");
  const auto dtype = type.cast<py::dtype>();
  require(dtype.itemsize() > 0 && is_plain(dtype), "the type does not fit a sequence");
  return {dtype.itemsize(), false};
}

inline std::unique_ptr<TypedIndex> make_index(
    std::vector<int64_t> shape, int64_t item_size,
    const std::vector<std::optional<LayoutTuple>>& described, const py::array& parts,
    const py::array& chunks, const py::array& names, std::shared_ptr<Files> files,
    const py::object& item_type) {
  std::vector<Layout> layouts;
  for (const auto& description : described) layouts.push_back(make_layout(description));
  auto made = std::make_unique<TypedIndex>(std::move(shape), item_size, std::move(layouts),
                                           records<PartEntry>(parts), records<ChunkEntry>(chunks),
                                           records<uint8_t>(names), std::move(files),
                                           make_items(item_type));
  made->item_type = item_type;
  return made;
}

inline Axis make_axis(const py::handle& given) {
  Axis axis;
  if (PyRange_Check(given.ptr())) {
    axis.count = static_cast<int64_t>(py::len(given));
    if (axis.count > 0) axis.start = given[py::int_(0)].cast<int64_t>();
    if (axis.count > 1) {
      require(!__builtin_sub_overflow(given[py::int_(1)].cast<int64_t>(), axis.start, &axis.step),
              "a step does not fit in 64 bits");
    }
    return axis;
  }
  const auto array = py::array_t<int64_t, py::array::c_style>::ensure(given);
  require(array && (array.ndim() == 1 || (array.ndim() == 2 && array.shape(1) == 3)),
          "an axis is a range, an array of positions, or an array of runs");
  axis.is_range = false;
  axis.runs.resize(array.shape(0));
  const int64_t* at = array.data();
  for (int64_t i = 0; i < array.shape(0); ++i) {
    axis.runs[i] =
        array.ndim() == 1 ? Run{at[i], 1, i} : Run{at[3 * i], at[3 * i + 1], at[3 * i + 2]};
  }
  return axis;
}

inline void require_output_for(const Index& index, const py::array& out) {
  if (!index.items.size) return require_writable_values(out);
  require(out.writeable() && out.dtype().kind() == 'O',
          "variable-length values need a writable output of objects");
}

inline Request make_plain_request(const py::tuple& given) {
  require(py::isinstance<py::array>(given[2]), "malformed request");
  const Index& index = given[0].cast<TypedIndex&>();
  auto out = given[2].cast<py::array>();
  require_output_for(index, out);
  PlainSelection selection;
  require(selection.parse(given[1], index.shape), "the key is not plain");
  return selection.request(index, out, given[3].cast<bool>());
}

inline Request make_request(const py::handle& described) {
  require(PyTuple_Check(described.ptr()), "malformed request");
  const auto given = py::reinterpret_borrow<py::tuple>(described);
  if (given.size() == 4) return make_plain_request(given);
  require(given.size() == 5 && py::isinstance<py::array>(given[2]), "malformed request");
  Request request;
  request.index = &given[0].cast<TypedIndex&>();
  const auto axes = given[1].cast<py::sequence>();
  auto out = given[2].cast<py::array>();
  request.byte_offset = given[3].cast<int64_t>();
  request.native_order = given[4].cast<bool>();
  const int rank = request.index->rank();
  require(static_cast<int>(axes.size()) == rank && out.ndim() >= rank,
          "a selection and its output need one entry for each axis");
  request.axes.reserve(rank);
  for (int k = 0; k < rank; ++k) request.axes.push_back(make_axis(axes[k]));

  // Axes past the array's belong to the element.
  require_output_for(*request.index, out);
  require(!request.index->items.size || out.ndim() == rank, "an object has no axes of its own");
  request.out = static_cast<uint8_t*>(out.mutable_data());
  request.byte_count = out.itemsize();
  for (py::ssize_t k = out.ndim() - 1; k >= 0; --k) {
    if (k < rank) {
      request.axes[k].out_length = out.shape(k);
      request.axes[k].out_stride = out.strides(k);
    } else {
      require(out.shape(k) == 1 || out.strides(k) == request.byte_count || out.size() == 0,
              "each element of the output must be contiguous");
      request.byte_count *= out.shape(k);
    }
  }
  return request;
}

inline std::vector<Request> make_requests(const py::object& given) {
  std::vector<Request> requests;
  requests.reserve(py::len(given));
  for (const py::handle request : given) requests.push_back(make_request(request));
  return requests;
}

inline py::object to_python(const Fault& fault) {
  const char* const kinds[] = {"corrupt", "changed", "system", "not ours", "remote", "unverified"};
  return py::module_::import("h5fast._base.errors")
      .attr("from_fault")(kinds[static_cast<int>(fault.kind)], fault.what(), fault.error_number,
                          py::bytes(fault.path), py::bytes(fault.dataset), fault.chunk);
}

}  // namespace h5fast
