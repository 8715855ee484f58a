// The calls that can take long: they start jobs, wait for them and encode, without the GIL.
//
// The core's threads never take the GIL or touch a Python object. A waiting thread comes back about
// every 50 ms, to run signal handlers and report progress. If either raises, the job is cancelled
// first, so that nothing writes to an output once the call has returned.
#pragma once

#include <unistd.h>

#include "base/pool.h"
#include "python/objects.h"
#include "run/chunk_list.h"

namespace h5fast {

// Once the interpreter is shutting down, taking the GIL back ends a daemon thread by unwinding its
// stack, through destructors that need the GIL. Such a thread sleeps until the process ends.
inline void without_gil(auto&& work) {
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    for (;;) pause();
  }
  if (error) std::rethrow_exception(error);
}

struct OwningJob {
  explicit OwningJob(py::object owners = {}) : owners(std::move(owners)) {}

  py::object owners;               // first, so that the job ends before its memory is let go
  std::unique_ptr<HeapRead> heap;  // if any values have variable length, until they are objects
  std::optional<Job> job;
  bool lacks_objects = false;

  Job& read(std::vector<Request> requests, int threads) {
    Job::Sequel sequel;
    if (std::ranges::any_of(requests, HeapRead::is_for)) {
      heap = std::make_unique<HeapRead>(requests);
      sequel = [values = heap.get(), threads] { return values->sequel(threads); };
      lacks_objects = true;
    }
    return job.emplace(std::move(requests), threads, std::move(sequel));
  }

  // Somebody must take the orders of a remote job, also after a fork.
  void attend() const {
    if (job->is_remote()) py::module_::import("h5fast._storage.remote.orders").attr("attend")();
  }

  void wait(const py::object& report) {
    for (;;) {
      bool done = false;
      try {
        attend();
        without_gil([&] { done = job->wait_briefly(); });
        if (!done && PyErr_CheckSignals()) throw py::error_already_set();
        if (!report.is_none()) report(job->progress());
      } catch (const py::error_already_set&) {
        cancel();
        throw;
      }
      if (done) break;
    }
    if (const auto values = std::move(heap)) {
      make_objects(*values);
      lacks_objects = false;
    }
    require(!lacks_objects, "the job was cancelled");
  }

  void cancel() {
    without_gil([&] { job->cancel(); });
  }
};

inline std::unique_ptr<OwningJob> read_as_listed(ChunkList& list, const py::tuple& request,
                                                 int threads) {
  auto made = std::make_unique<OwningJob>(py::make_tuple(request));
  made->read(make_requests(made->owners), threads).start_unlisted();
  list.reader = &*made->job;
  list.is_lent = true;
  return made;
}

inline std::unique_ptr<OwningJob> submit(const py::list& given, int threads, bool background) {
  auto made = std::make_unique<OwningJob>(py::tuple(given));
  std::vector<Request> requests = make_requests(made->owners);
  int64_t runs = 0;
  for (const Request& request : requests) {
    for (const Axis& axis : request.axes) runs += axis.runs.size();
    runs += request.index->parts.size() / 64;
  }
  const auto start = [&] { made->read(std::move(requests), threads).start(!background); };
  runs > kPlannedWithGil ? without_gil(start) : start();
  if (background) made->attend();
  return made;
}

inline std::unique_ptr<OwningJob> check(const py::object& index, int threads) {
  auto made = std::make_unique<OwningJob>(index);
  made->job.emplace(index.cast<TypedIndex&>(), threads).start(false);
  return made;
}

inline py::array_t<int64_t> chunks_touched(const TypedIndex& index, const py::sequence& axes) {
  Request request{.index = &index, .axes = {}, .byte_count = index.item_size};
  for (const py::handle given : axes) {
    Axis& axis = request.axes.emplace_back(make_axis(given));
    axis.out_length = axis.is_range ? axis.count : INT64_MAX;
  }
  request.normalise();
  std::vector<int64_t> numbers;
  for (const Plan& plan : partition({&request, 1})) {
    for (int64_t i = 0; i < plan.size(); ++i) numbers.push_back(plan.chunk(i));
  }
  return py::array_t<int64_t>(std::ssize(numbers), numbers.data());
}

inline py::list encode(const py::array_t<uint8_t, py::array::c_style>& chunks,
                       const Filters& filters, int threads) {
  require(chunks.ndim() == 2 && chunks.shape(1) > 0, "give one row of bytes for each chunk");
  require(threads >= 1 && threads <= TaskSet::kMostThreads, "threads must be from 1 to 1024");
  const Pipeline pipeline = make_pipeline(filters);
  const uint8_t* data = chunks.data();
  const size_t size = chunks.shape(1);
  std::vector<std::vector<uint8_t>> encoded(chunks.shape(0));
  without_gil([&] {
    parallel_for(std::ssize(encoded), threads,
                 [&](int64_t i) { encoded[i] = pipeline.encode({data + i * size, size}); });
  });
  py::list result;
  for (auto& bytes : encoded) {
    result.append(py::bytes(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
    bytes = std::vector<uint8_t>();
  }
  return result;
}

}  // namespace h5fast
