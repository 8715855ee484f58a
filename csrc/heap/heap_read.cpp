#include "heap/heap_read.h"

#include <cstdlib>

#include "base/per_thread.h"
#include "base/pool.h"
#include "plan/coalesce.h"
#include "storage/byte_source.h"

namespace h5fast {
namespace {

// Work is estimated in bytes read.
constexpr uint64_t kCostOfAValue = 64;
constexpr uint64_t kWorthSharing = 256 * kKiB;
constexpr uint64_t kSmallestTask = 128 * kKiB;
constexpr uint64_t kLargestTask = 2 * kMiB;

// Larger than any file, yet a few such numbers can be added.
constexpr uint64_t kPastAnyFile = uint64_t{1} << 61;

struct Scratch {
  Buffer merged, whole;
  Collection collection;
};
PerThread<Scratch> thread_scratch;

uint8_t* allocate(uint64_t size) {
  void* memory = std::malloc(size);
  if (!memory) throw std::bad_alloc();
  return static_cast<uint8_t*>(memory);
}

// Gives the positions consecutive places, and returns how many there are.
int64_t pack(Axis& axis) {
  int64_t count = axis.is_range ? axis.count : 0;
  for (Run& run : axis.runs) {
    run.place = count;
    count = checked_sum(count, run.count);
  }
  return axis.out_length = count;
}

}  // namespace

// Reads some collections of one file.
class HeapRead::Task {
 public:
  Task(const HeapRead& read, const Stretch& first, StoragePace& pace)
      : read_(read), hints_(first.files->hints), pace_(pace), latest_(&first) {}

  ~Task() {
    count(counters.bytes_read, bytes_read_);
    scratch_.merged.trim();
    scratch_.whole.trim();
  }

  void run(std::span<Visit> visits) {
    try {
      source_ = latest_->files->open(latest_->file);
      visit_all(visits);
      count(counters.collections_read, std::ssize(visits));
    } catch (Fault& fault) {
      fault.path = latest_->files->path(latest_->file);
      fault.dataset = origin(*latest_).part.name();
      throw;
    }
  }

 private:
  const Origin& origin(const Stretch& stretch) const { return search_.origins[stretch.origin]; }

  void visit_all(std::span<Visit> visits) {
    try {
      while (!visits.empty()) visits = visits.subspan(visit_neighbours(visits));
    } catch (const Fault& fault) {
      if (fault.kind != Fault::Kind::kCorrupt) throw;
      source_->version();  // bytes that make no sense may be another file's
      corrupt("the heap of variable-length values at byte " + std::to_string(latest_->offset) +
              " is damaged: " + fault.what());
    }
    source_->version();
  }

  // Returns how many of the first visits one read has served.
  size_t visit_neighbours(std::span<Visit> visits) {
    latest_ = visits[0].stretches.data();
    if (visits[0].size > hints_.largest && read_in_place(visits[0])) return 1;
    const Merged merged = coalesce<Visit>(visits, hints_.gap, hints_.largest);
    // A damaged count must not decide how much memory is taken.
    const uint64_t size = std::min({merged.size, hints_.largest, room_at(merged.offset)});
    const MutableBytes bytes = scratch_.merged.get(size);
    read(merged.offset, bytes);
    for (Visit& visit : visits.first(merged.count)) {
      latest_ = visit.stretches.data();
      const HeapFormat& format = origin(*latest_).part.layout->heap;
      const Bytes start = bytes.subspan(std::min(visit.offset - merged.offset, size));
      const Bytes whole = completed(visit.offset, start, format);
      const StoragePace::Turn turn(pace_);
      scratch_.collection.parse(whole, format);
      copy_contents(visit);
    }
    return merged.count;
  }

  // All of the collection whose first bytes, at least, have been read.
  Bytes completed(uint64_t offset, Bytes start, const HeapFormat& format) {
    const uint64_t size = Collection::size_of(start, room_at(offset), format);
    if (size <= start.size()) return start.first(size);
    const MutableBytes whole = scratch_.whole.get(size);
    std::ranges::copy(start, whole.begin());
    read(offset + start.size(), whole.subspan(start.size()));
    return whole;
  }

  // HDF5 makes a collection for each large value, which can then go straight to its own memory.
  bool read_in_place(const Visit& visit) {
    constexpr uint64_t kBothHeaders = 2 * Collection::kHeaderBytes;
    const Stretch& stretch = visit.stretches[0];
    const auto& [wanted, part] = origin(stretch);
    if (visit.stretches.size() > 1 || stretch.end - stretch.first > 1 ||
        part.index->items.are_characters || room_at(visit.offset) < kBothHeaders) {
      return false;
    }
    uint8_t start[kBothHeaders];
    read(visit.offset, start);
    const HeapFormat& format = part.layout->heap;
    const Reference reference = read_.reference(*wanted, part, stretch.first);
    const uint64_t size = reference.count * part.index->items.size;
    if (Collection::size_of(start, room_at(visit.offset), format) < kBothHeaders + size || !size ||
        !Collection::is_object(start + Collection::kHeaderBytes, reference.number, size, format)) {
      return false;
    }
    uint8_t* const content = search_.contents[stretch.first] = allocate(size);
    read(visit.offset + kBothHeaders, {content, size});
    return true;
  }

  void copy_contents(Visit& visit) {
    uint64_t characters = 0;
    for_each_object(visit, [&](const Items& items, Bytes object, uint8_t*& content) {
      if (items.are_characters) {
        characters += object.size();
      } else {
        std::memcpy(content = allocate(object.size()), object.data(), object.size());
      }
    });
    if (!characters) return;
    visit.strings.reset(new uint8_t[characters]);
    uint8_t* next = visit.strings.get();
    for_each_object(visit, [&](const Items& items, Bytes object, uint8_t*& content) {
      if (!items.are_characters) return;
      std::memcpy(content = next, object.data(), object.size());
      next += object.size();
    });
  }

  // Empty objects are checked, and then left out.
  void for_each_object(const Visit& visit, auto&& use) {
    for (const Stretch& stretch : visit.stretches) {
      latest_ = &stretch;
      const auto& [wanted, part] = origin(stretch);
      const Items items = part.index->items;
      for (int64_t element = stretch.first; element < stretch.end; ++element) {
        const Reference to = read_.reference(*wanted, part, element);
        const Bytes object = scratch_.collection.object(to.number, to.count * items.size);
        if (!object.empty()) use(items, object, search_.contents[element]);
      }
    }
  }

  uint64_t room_at(uint64_t offset) const {
    return source_->size() - std::min(offset, source_->size());
  }

  void read(uint64_t offset, MutableBytes to) {
    if (to.empty()) return;
    bytes_read_ += to.size();
    pace_.time(1, to.size(), [&] {
      spread(to.size(), to.size(), [&](uint64_t first, uint64_t last) {
        const Extent portion[] = {{offset + first, last - first, to.data() + first}};
        source_->read(portion);
      });
    });
  }

  const HeapRead& read_;
  Search& search_ = *read_.search_;
  const ReadHints& hints_;
  StoragePace& pace_;
  const Stretch* latest_;  // to blame
  std::shared_ptr<const ByteSource> source_;
  Scratch& scratch_ = thread_scratch.get();
  int64_t bytes_read_ = 0;
};

HeapRead::HeapRead(std::span<Request> requests) {
  int64_t bytes = 0;
  for (Request& request : requests) {
    if (!is_for(request)) continue;
    request.byte_count = request.index->item_size;
    request.normalise();
    std::vector<int64_t> offsets{0};
    for (const Axis& axis : std::span(request.axes).subspan(1)) {
      std::vector<int64_t> inner;
      for (const int64_t outer : offsets) {
        axis.for_each([&](int64_t, int64_t offset) { inner.push_back(outer + offset); });
      }
      offsets = std::move(inner);
    }
    wanted_.push_back(
        {request.index, request.axes[0], request.out, std::move(offsets), elements_, bytes});
    int64_t stride = request.byte_count;
    for (auto axis = request.axes.rbegin(); axis != request.axes.rend(); ++axis) {
      axis->out_stride = stride;
      stride = checked_product(stride, pack(*axis));
    }
    bytes = checked_sum(bytes, stride);
    elements_ += stride / request.byte_count;
  }
  references_ = memory_.get(bytes).data();
  auto wanted = wanted_.begin();
  for (Request& request : requests) {
    if (is_for(request)) request.out = references_ + wanted++->first_byte;
  }
}

HeapRead::Search::~Search() {
  for (const Stretch& stretch : stretches) {
    if (origins[stretch.origin].part.index->items.are_characters) continue;
    for (int64_t i = stretch.first; i < stretch.end; ++i) std::free(contents[i]);
  }
}

void HeapRead::list_stretches(Search& search) const {
  auto& origins = search.origins;
  auto& stretches = search.stretches;
  for_each_row([&](const Wanted& wanted, const Part& part, uint8_t*, int64_t first) {
    if (origins.empty() || origins.back().wanted != &wanted ||
        origins.back().part.ordinal != part.ordinal) {
      origins.push_back({&wanted, part});
    }
    const size_t origin = origins.size() - 1;
    for (int64_t i = first; i < first + std::ssize(wanted.offsets_in_row); ++i) {
      const Reference to = reference(wanted, part, i);
      if (to.is_null()) continue;
      const uint64_t offset = part.layout->heap.base + std::min(to.address, kPastAnyFile);
      if (stretches.empty() || stretches.back().offset != offset || stretches.back().end != i ||
          stretches.back().origin != origin) {
        stretches.push_back({&part.index->files->home(), part.file, offset, origin, i, i, 0});
      }
      Stretch& stretch = stretches.back();
      ++stretch.end;
      const uint64_t room = Collection::room_for(to.count * part.index->items.size);
      stretch.room = std::min(stretch.room + room, kPastAnyFile);
    }
  });
  std::ranges::sort(stretches, {}, &Stretch::collection);
}

void HeapRead::list_visits(Search& search) {
  auto& visits = search.visits;
  const auto& stretches = search.stretches;
  for (auto next = stretches.begin(); next != stretches.end();) {
    const auto first = next;
    uint64_t size = Collection::kHeaderBytes;
    for (; next != stretches.end() && next->collection() == first->collection(); ++next) {
      size = std::min(size + next->room, kPastAnyFile);
    }
    // A guess that is too small costs another read, and so does one that is a gap too large.
    size = std::max(size, Collection::kUsualLeastBytes) + first->files->hints.gap / 2;
    visits.push_back({first->offset, size, {first, next}, nullptr});
  }
}

std::unique_ptr<Job> HeapRead::sequel(int threads) {
  auto search = std::make_unique<Search>();
  search->contents.resize(elements_);
  list_stretches(*search);
  list_visits(*search);
  search_ = std::move(search);
  auto& visits = search_->visits;

  const auto cost_of = [](const Visit& visit) {
    uint64_t cost = std::min(visit.size, kLargestTask);
    for (const Stretch& each : visit.stretches) cost += (each.end - each.first) * kCostOfAValue;
    return cost;
  };
  Job::Tasks tasks;
  uint64_t total = 0;
  for (const Visit& visit : visits) {
    const Files& files = *visit.stretches[0].files;
    total += cost_of(visit);
    tasks.is_remote |= files.hints.is_remote;
    tasks.storage_is_slow |= files.slow || tasks.is_remote;
    tasks.in_flight = std::max(tasks.in_flight, files.hints.in_flight);
  }
  // On slow storage each read wants its own thread.
  const uint64_t task_cost = tasks.storage_is_slow
                                 ? std::min(total / tasks.in_flight, kLargestTask)
                                 : std::clamp(total / (16 * threads), kSmallestTask, kLargestTask);
  std::vector<std::span<Visit>> shares;
  for (auto next = visits.begin(); next != visits.end();) {
    const auto first = next;
    const auto in_same_file = [&](const Stretch& other) {
      return other.files == first->stretches[0].files && other.file == first->stretches[0].file;
    };
    uint64_t cost = 0;
    do {
      cost += cost_of(*next++);
    } while (next != visits.end() && cost < task_cost && in_same_file(next->stretches[0]));
    shares.emplace_back(first, next);
  }
  tasks.count = std::ssize(shares);
  tasks.are_small = total < kWorthSharing && tasks.count < 8;
  tasks.run = [this, shares = std::move(shares)](int64_t task, StoragePace& pace) {
    Task(*this, shares[task][0].stretches[0], pace).run(shares[task]);
  };
  return std::make_unique<Job>(std::move(tasks), threads);
}

}  // namespace h5fast
