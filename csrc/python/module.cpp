// The extension `h5fast._core`. It only binds; `_core.pyi` documents it.
#include "base/cpu.h"
#include "base/system.h"
#include "plan/mappings.h"
#include "python/driver.h"
#include "python/look_up.h"
#include "python/plain_reader.h"
#include "python/read_cost.h"
#include "python/read_trace.h"
#include "storage/memory.h"

PYBIND11_MODULE(_core, module) {
  using namespace h5fast;
  using namespace py::literals;

  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const Fault& fault) {
      const py::object error = to_python(fault);
      py::set_error(py::type::of(error), error);
    }
  });

  py::dict filters;
  for (const Codec* codec : all_codecs()) filters[py::int_(codec->id)] = codec->name;
  module.attr("FILTERS") = filters;
  module.attr("MOST_CHUNK_BYTES") = kMostChunkBytes;
  module.attr("MOST_THREADS") = TaskSet::kMostThreads;
  module.attr("HEADER_BYTES") = kHeaderBytes;

  // These view the arrays that they are given, so they keep them alive.
  py::class_<Files, std::shared_ptr<Files>>(module, "Files");
  py::class_<LocalFiles, Files, std::shared_ptr<LocalFiles>>(module, "LocalFiles")
      .def(py::init(&make_local_files), "folder"_a, "paths"_a, "entries"_a, "seen"_a,
           "indexed_ns"_a, py::keep_alive<1, 3>(), py::keep_alive<1, 4>(), py::keep_alive<1, 5>())
      .def(
          "set_metadata_extents",
          [](LocalFiles& files, const py::array& ranges, const py::array& extents) {
            files.set_metadata_extents(records<ExtentRange>(ranges),
                                       records<MetadataExtent>(extents));
          },
          py::keep_alive<1, 2>(), py::keep_alive<1, 3>())
      .def("check_file",
           [](LocalFiles& files, int64_t file) {
             try {
               files.open(file)->version();
             } catch (Fault& fault) {
               fault.path = files.path(file);
               throw;
             }
           })
      .def("close", [](LocalFiles& files) {
        files.close();
        chunk_cache::release_large_chunk(files);
      });
  py::class_<RemoteFiles, Files, std::shared_ptr<RemoteFiles>>(module, "RemoteFiles")
      .def(py::init(&make_remote_files), "folder"_a, "paths"_a, "entries"_a, "owner"_a, "access"_a,
           "contents"_a, py::keep_alive<1, 3>(), py::keep_alive<1, 4>(), py::keep_alive<1, 5>(),
           py::keep_alive<1, 7>())
      .def("close", [](RemoteFiles& files) { chunk_cache::release_large_chunk(files); });
  py::class_<MemoryFiles, Files, std::shared_ptr<MemoryFiles>>(module, "MemoryFiles")
      .def(py::init([](const py::array& stored, Files& origin) {
             return std::make_shared<MemoryFiles>(records<uint8_t>(stored), origin);
           }),
           "stored"_a, "origin"_a, py::keep_alive<1, 2>(), py::keep_alive<1, 3>());
  py::class_<TypedIndex>(module, "Index")
      .def(py::init(&make_index), "shape"_a, "item_size"_a, "layouts"_a, "parts"_a, "chunks"_a,
           "names"_a, "files"_a.none(false), "item_type"_a = py::none(), py::keep_alive<1, 5>(),
           py::keep_alive<1, 6>(), py::keep_alive<1, 7>(), py::keep_alive<1, 8>())
      .def("set_opened_ns",
           [](TypedIndex& index, int64_t opened_ns) { index.opened_ns = opened_ns; })
      .def("chunks_touched", &chunks_touched, "axes"_a);

  const py::custom_type_setup with_subscript(
      [](PyHeapTypeObject* type) { type->as_mapping.mp_subscript = &PlainReader::subscript; });
  py::class_<PlainReader>(module, "PlainReader", with_subscript)
      .def(py::init<const py::object&, py::dtype, bool, py::object>())
      .def("read", &PlainReader::read)
      .def("read_many", &PlainReader::read_many)
      .def("request", &PlainReader::request);
  numpy_integer_type =
      reinterpret_cast<PyTypeObject*>(py::module_::import("numpy").attr("integer").ptr());
  module.def("plain_key", &plain_key);

  const py::custom_type_setup with_cost(
      [](PyHeapTypeObject* type) { type->as_mapping.mp_subscript = &ReadCost::subscript; });
  py::class_<ReadCost>(module, "ReadCost", with_cost)
      .def(py::init([](decltype(ReadCost::axes) axes, double item, double listed, double chunk,
                       double cached_chunks, double few_items, double least) {
        for (const auto& [length, side] : axes) require(length > 0 && side > 0, "an axis is empty");
        return ReadCost{std::move(axes), item, listed, chunk, cached_chunks, few_items, least};
      }));

  py::class_<OwningJob>(module, "Job")
      .def("wait", &OwningJob::wait, "report"_a = py::none())
      .def("cancel", &OwningJob::cancel)
      .def("faults", [](OwningJob& owner) {
        py::list errors;
        for (const Fault& fault : owner.job->faults()) errors.append(to_python(fault));
        return errors;
      });

  py::class_<Order, std::shared_ptr<Order>>(module, "Order")
      .def_property_readonly("file",
                             [](const Order& order) {
                               return py::make_tuple(order.owner, py::bytes(order.path),
                                                     order.file.size, order.file.mtime_ns);
                             })
      .def_property_readonly(
          "extents",
          [](const Order& order) {
            py::list extents;
            for (const Extent& each : order.extents) {
              extents.append(py::make_tuple(each.offset, each.offset + each.size));
            }
            return extents;
          })
      .def_property_readonly("is_open", &Order::is_open)
      .def("fill",
           [](Order& order, size_t extent, uint64_t offset, const py::buffer& bytes) {
             const py::buffer_info view = bytes.request();
             require(view.ndim == 1 && view.strides[0] == 1, "give contiguous bytes");
             order.fill(extent, offset, {static_cast<uint8_t*>(view.ptr), size_t(view.size)});
           })
      .def("fail", &Order::fail);
  module.def("mailbox", &mailbox::descriptor);
  module.def("take_orders", &mailbox::take);
  module.def("driver_definition", &driver::definition);
  module.def("take_trouble", &driver::take_trouble);
  module.def("install_read_trace", &read_trace::install);
  module.def("take_traced_reads", [] {
    const auto reads = read_trace::take();
    return py::bytes(reinterpret_cast<const char*>(reads.data()), reads.size() * sizeof reads[0]);
  });

  py::class_<Hdf5>(module, "Hdf5")
      .def(py::init<py::function>())
      .def("look_up", &Hdf5::look_up)
      .def("number_attribute", &Hdf5::number_attribute);

  py::class_<ChunkList>(module, "ChunkList", py::buffer_protocol())
      .def(py::init<std::vector<uint64_t>, std::vector<uint64_t>, uint64_t, uint64_t>())
      .def_property_readonly("callback",
                             [](ChunkList& list) {
                               return std::pair(reinterpret_cast<uintptr_t>(&ChunkList::add),
                                                reinterpret_cast<uintptr_t>(&list));
                             })
      .def("room",
           [](const py::object& self) {
             auto& entries = self.cast<ChunkList&>().entries;
             return py::array_t<uint8_t>(entries.capacity() * sizeof(ChunkEntry),
                                         reinterpret_cast<uint8_t*>(entries.data()), self);
           })
      .def("read_as_listed", &read_as_listed, "request"_a, "threads"_a)
      .def_readonly("reader_has_all", &ChunkList::reader_has_all)
      .def_readonly("lacked_memory", &ChunkList::lacked_memory)
      .def_buffer([](ChunkList& list) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(list.entries.data()),
                               std::ssize(list.entries) * sizeof(ChunkEntry));
      });

  module.def("submit", &submit, "requests"_a, "threads"_a, "background"_a);
  module.def("check", &check, "index"_a, "threads"_a);
  module.def("encode", &encode, "chunks"_a, "filters"_a, "threads"_a);
  module.def("list_mappings", [](std::string_view block, int length_size,
                                 const std::vector<int64_t>& shape) {
    const auto rows = list_mappings(view_of(block), length_size, shape);
    return py::bytes(reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(int64_t));
  });
  module.def("keeps_inode_numbers", &keeps_inode_numbers);
  module.def("create_memory_file", [](const char* name) {
    const std::optional<int> descriptor = create_memory_file(name);
    if (descriptor == -1) {
      PyErr_SetFromErrno(PyExc_OSError);
      throw py::error_already_set();
    }
    return descriptor;
  });
  // pybind11 translates a C++ exception that escapes from another extension's `function`.
  module.def("call_catching", [](const py::function& function, const py::args& arguments) {
    return function(*arguments);
  });
  module.def("has_room_for_thread", &has_room_for_thread);
  module.def("prepare_thread", &prepare_thread);
  module.def("set_cache_bytes", &chunk_cache::set_limit, "size"_a, "eager"_a = true,
             "arena_descriptor"_a = -1);
  module.def("get_arena_descriptor", &get_arena_descriptor);
  module.def("cache_bytes", &chunk_cache::limit);
  module.def("clear_cache", &chunk_cache::clear);
  module.def("counters", [] {
    py::dict totals;
    for (const Counter* counter : Counter::all) totals[counter->name] = counter->load();
    return totals;
  });
  module.def("use_tuned_kernels",
             [](bool wanted) { return tuned_kernels = wanted && cpu_has_tuned_kernels(); });
  module.def("use_wide_kernels",
             [](bool wanted) { return wide_kernels = wanted && cpu_has_wide_kernels(); });
  module.def(
      "inject_faults",
      [](int64_t delay_us, int64_t most_bytes, int error_number, int64_t error_every,
         bool readers_collide) {
        injected.readers_collide = readers_collide;
        injected.delay_us = delay_us;
        injected.most_bytes = most_bytes;
        injected.error_every = std::max<int64_t>(error_every, 1);
        injected.error_number = error_number;
      },
      py::kw_only(), "delay_us"_a = 0, "most_bytes"_a = 0, "error_number"_a = 0,
      "error_every"_a = 1, "readers_collide"_a = false);
}
