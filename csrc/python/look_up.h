// Opens an object by its name and, of a dataset, asks at once what a small read will need.
//
// That is a dozen calls of HDF5, and h5py's Python objects around them cost as much again. This
// makes the calls on the libhdf5 that h5py has loaded, whose functions it is given by address. The
// caller holds h5py's lock. It only reports: `_hdf5/outline.py` decides what the facts mean, and
// whatever is left out here as None is asked of h5py.
#pragma once

#include "python/calls.h"
#include "run/chunk_list.h"

namespace h5fast {

class Hdf5 {
 public:
  using Id = int64_t;

  // `address_of(name)` gives 0 for a function that this HDF5 lacks.
  explicit Hdf5(py::function address_of) : address_of_(std::move(address_of)) {}

  // None if the object is missing or lies in another file. Otherwise its identifier, which the
  // caller owns, its H5I_type_t, and `facts_of` it if that is a dataset and they are wanted.
  py::object look_up(Id file, const char* name, bool with_facts) const {
    Owned object(*this, open_(file, name, 0));
    if (object.id < 0 || Owned(*this, file_of_(object.id)).id != file) return py::none();
    const int kind = kind_of_(object.id);
    const bool is_dataset = with_facts && kind == kDataset;
    py::object found =
        py::make_tuple(object.id, kind, is_dataset ? facts_of(object.id) : py::none());
    object.id = -1;
    return found;
  }

  // (encoded type, stored bytes) of an attribute that is one number; else None.
  py::object number_attribute(Id owner, const char* name) const {
    const Owned attribute(*this, open_attribute_(owner, name, 0));
    if (attribute.id < 0) return py::none();
    const Owned type(*this, attribute_type_(attribute.id));
    const py::object encoded = encoded_number(type.id);
    if (encoded.is_none()) return encoded;
    const Owned space(*this, attribute_space_(attribute.id));
    char value[8];
    const size_t size = size_of_(type.id);
    if (lengths_(space.id, nullptr, nullptr) != 0 || point_count_(space.id) != 1 ||
        size > sizeof value || read_attribute_(attribute.id, type.id, value) < 0) {
      return py::none();
    }
    return py::make_tuple(encoded, py::bytes(value, size));
  }

 private:
  static constexpr int kDataset = 5, kInteger = 0, kFloat = 1, kRawEdges = 2;
  static constexpr uint64_t kUndefined = ~uint64_t{0};
  // Listing more would slow down those who want only the shape.
  static constexpr uint64_t kFewChunks = 8;

  struct Owned {
    Owned(const Hdf5& hdf5_in, Id id_in) : hdf5(hdf5_in), id(id_in) {}
    Owned(const Owned&) = delete;
    ~Owned() {
      if (id >= 0) hdf5.release_(id);
    }
    const Hdf5& hdf5;
    Id id;
  };

  template <class T>
  static py::tuple as_tuple(const T* values, size_t count) {
    py::tuple tuple(count);
    for (size_t i = 0; i < count; ++i) tuple[i] = values[i];
    return tuple;
  }

  // (shape, encoded type, offset, stored bytes, chunks), of a contiguous or a chunked dataset. For
  // the shape of a virtual one, HDF5 may open its sources.
  py::object facts_of(Id dataset) const {
    const uint64_t offset = offset_(dataset);
    int index_type;
    const bool is_chunked = offset == kUndefined;
    if (is_chunked && index_type_(dataset, &index_type) < 0) return py::none();
    const Owned space(*this, space_(dataset));
    uint64_t shape[kMostAxes], limits[kMostAxes];
    const int rank = lengths_(space.id, shape, limits);
    if (rank < 0 || (rank == 0 && point_count_(space.id) != 1)) return py::none();
    const py::object type = encoded_number(Owned(*this, type_(dataset)).id);
    if (!is_chunked) {
      return py::make_tuple(as_tuple(shape, rank), type, offset, stored_bytes_(dataset),
                            py::none());
    }
    // HDF5 can misreport the places of chunks if a later axis is unlimited.
    const bool is_listed = rank > 0 && list_chunks_ && !type.is_none() &&
                           !std::count(limits + 1, limits + rank, kUndefined);
    return py::make_tuple(as_tuple(shape, rank), type, -1, 0,
                          is_listed ? few_chunks(dataset, {shape, shape + rank}) : py::none());
  }

  py::object encoded_number(Id type) const {
    const int family = class_of_(type);
    char encoded[64];
    size_t size = 0;
    const bool fits = (family == kInteger || family == kFloat) &&
                      encode_(type, nullptr, &size) >= 0 && size <= sizeof encoded;
    if (!fits || encode_(type, encoded, &size) < 0) return py::none();
    return py::bytes(encoded, size);
  }

  // (chunk shape, filters, table), if there are few, all were written and all pass the filters.
  py::object few_chunks(Id dataset, const std::vector<uint64_t>& shape) const {
    const Owned properties(*this, properties_(dataset));
    std::vector<uint64_t> sides(shape.size());
    unsigned options;
    if (chunk_shape_(properties.id, int(sides.size()), sides.data()) != std::ssize(sides) ||
        chunk_options_(properties.id, &options) < 0 || (options & kRawEdges)) {
      return py::none();
    }
    uint64_t count = 1;
    for (size_t k = 0; k < shape.size(); ++k) {
      if (!shape[k] || !sides[k] || (shape[k] - 1) / sides[k] >= kFewChunks / count) {
        return py::none();
      }
      count *= (shape[k] - 1) / sides[k] + 1;
    }
    ChunkList list(shape, sides, count, count);
    if (list_chunks_(dataset, 0, &ChunkList::add, &list) != 0 || list.entries.size() != count) {
      return py::none();
    }
    for (int64_t number = 0; const ChunkEntry& entry : list.entries) {
      if (entry.number != number++) return py::none();
    }
    const py::object filters = filters_of(properties.id);
    if (filters.is_none()) return filters;
    const auto table = reinterpret_cast<const char*>(list.entries.data());
    return py::make_tuple(as_tuple(sides.data(), sides.size()), filters,
                          py::bytes(table, count * sizeof(ChunkEntry)));
  }

  py::object filters_of(Id properties) const {
    const int count = filter_count_(properties);
    if (count < 0) return py::none();
    py::tuple filters(count);
    for (int i = 0; i < count; ++i) {
      unsigned values[16];
      size_t used = std::size(values);
      const int number = filter_(properties, i, nullptr, &used, values, 0, nullptr, nullptr);
      if (number < 0 || used > std::size(values)) return py::none();
      filters[i] = py::make_tuple(number, as_tuple(values, used));
    }
    return filters;
  }

  template <class Signature>
  Signature* bound(const char* name) const {
    return reinterpret_cast<Signature*>(address_of_(name).cast<uintptr_t>());
  }

  const py::function address_of_;
#define H5FAST_BOUND(member, name, ...) \
  std::add_pointer_t<__VA_ARGS__> const member = bound<__VA_ARGS__>(#name)
  H5FAST_BOUND(open_, H5Oopen, Id(Id, const char*, Id));
  H5FAST_BOUND(release_, H5Idec_ref, int(Id));
  H5FAST_BOUND(file_of_, H5Iget_file_id, Id(Id));
  H5FAST_BOUND(kind_of_, H5Iget_type, int(Id));
  H5FAST_BOUND(offset_, H5Dget_offset, uint64_t(Id));
  H5FAST_BOUND(stored_bytes_, H5Dget_storage_size, uint64_t(Id));
  H5FAST_BOUND(index_type_, H5Dget_chunk_index_type, int(Id, int*));
  H5FAST_BOUND(space_, H5Dget_space, Id(Id));
  H5FAST_BOUND(lengths_, H5Sget_simple_extent_dims, int(Id, uint64_t*, uint64_t*));
  H5FAST_BOUND(point_count_, H5Sget_simple_extent_npoints, int64_t(Id));
  H5FAST_BOUND(type_, H5Dget_type, Id(Id));
  H5FAST_BOUND(class_of_, H5Tget_class, int(Id));
  H5FAST_BOUND(encode_, H5Tencode, int(Id, void*, size_t*));
  H5FAST_BOUND(properties_, H5Dget_create_plist, Id(Id));
  H5FAST_BOUND(chunk_shape_, H5Pget_chunk, int(Id, int, uint64_t*));
  H5FAST_BOUND(chunk_options_, H5Pget_chunk_opts, int(Id, unsigned*));
  H5FAST_BOUND(filter_count_, H5Pget_nfilters, int(Id));
  H5FAST_BOUND(filter_, H5Pget_filter2,
               int(Id, unsigned, unsigned*, size_t*, unsigned*, size_t, char*, unsigned*));
  H5FAST_BOUND(list_chunks_, H5Dchunk_iter, int(Id, Id, decltype(&ChunkList::add), void*));
  H5FAST_BOUND(size_of_, H5Tget_size, size_t(Id));
  H5FAST_BOUND(open_attribute_, H5Aopen, Id(Id, const char*, Id));
  H5FAST_BOUND(attribute_type_, H5Aget_type, Id(Id));
  H5FAST_BOUND(attribute_space_, H5Aget_space, Id(Id));
  H5FAST_BOUND(read_attribute_, H5Aread, int(Id, Id, void*));
#undef H5FAST_BOUND
};

}  // namespace h5fast
