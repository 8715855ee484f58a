// Reading variable-length values: first their references, then the collections that hold them.
//
// The references are ordinary elements, so an ordinary job reads them, into memory of this class.
// Its sequel sorts them by collection and reads each collection once, whichever requests want it.
// It copies out each value's *content*, which is then handed over with the value's *place* in the
// request's own output. Nothing here writes to that output, whose elements are the caller's
// objects.
//
// The content of a sequence has its own `malloc`, so that an array can adopt it without a copy.
// Strings are copied again in any case, so those of one collection share their memory.
#pragma once

#include "heap/collection.h"
#include "run/job.h"

namespace h5fast {

class HeapRead {
 public:
  struct Value {
    const Index& index;
    uint8_t* place;
    uint64_t count;  // of items
    // Null if it is empty. Whoever adopts that of a sequence sets this to null, and frees it.
    uint8_t*& content;
  };

  static bool is_for(const Request& request) { return request.index->items.size > 0; }

  // Redirects the requests that it is for. Their indexes must outlive it.
  explicit HeapRead(std::span<Request> requests);

  // The sequel of the job that runs those requests. It forgets what an earlier sequel read.
  std::unique_ptr<Job> sequel(int threads);

  // Once that job has finished, calls `take(Value)` for every element that it read.
  void hand_over(auto&& take) {
    for_each_row([&](const Wanted& wanted, const Part& part, uint8_t* place, int64_t element) {
      for (const int64_t offset : wanted.offsets_in_row) {
        const uint64_t count = reference(wanted, part, element).count;
        take(Value{*part.index, place + offset, count, search_->contents[element++]});
      }
    });
  }

 private:
  // One request as it was given. The *elements* of all requests are numbered in one series.
  struct Wanted {
    const Index* index;
    Axis rows;
    uint8_t* out;
    std::vector<int64_t> offsets_in_row;  // of each place in `out`, from that of its row
    int64_t first_element, first_byte;    // of its references
  };
  // The rows of one request that come from one part.
  struct Origin {
    const Wanted* wanted;
    Part part;
  };
  // Consecutive elements whose values lie in the same collection.
  struct Stretch {
    Files* files;
    int64_t file;
    uint64_t offset;
    size_t origin;
    int64_t first, end;
    uint64_t room;  // that their objects take

    auto collection() const { return std::tuple(files, file, offset); }
  };
  // One collection to read. Only its header tells its size, so `size` is a guess.
  struct Visit {
    uint64_t offset, size;
    std::span<const Stretch> stretches;
    std::unique_ptr<uint8_t[]> strings;
  };
  // All that the sequel's threads change. It is complete before it is kept, so that a child which
  // was forked at any moment can drop it.
  struct Search {
    ~Search();

    std::vector<uint8_t*> contents;  // for each element
    std::vector<Origin> origins;
    std::vector<Stretch> stretches;
    std::vector<Visit> visits;
  };
  class Task;

  Reference reference(const Wanted& wanted, const Part& part, int64_t element) const {
    const int64_t at = (element - wanted.first_element) * wanted.index->item_size;
    return {references_ + wanted.first_byte + at, part.layout->heap};
  }

  // Calls `visit(wanted, part, place, first element)`. Parts that jobs leave out are left out.
  void for_each_row(auto&& visit) const {
    for (const Wanted& wanted : wanted_) {
      Part part{};
      int64_t element = wanted.first_element;
      wanted.rows.for_each([&](int64_t row, int64_t offset) {
        if (row < part.first_row || row - part.first_row >= part.rows) {
          part = wanted.index->part_with_row(row);
        }
        if (part.layout->native) visit(wanted, part, wanted.out + offset, element);
        element += std::ssize(wanted.offsets_in_row);
      });
    }
  }

  void list_stretches(Search& search) const;
  static void list_visits(Search& search);

  std::vector<Wanted> wanted_;
  int64_t elements_ = 0;
  Buffer memory_;
  uint8_t* references_ = nullptr;
  std::unique_ptr<Search> search_;
};

}  // namespace h5fast
