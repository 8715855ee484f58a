#include "run/task.h"

#include <optional>

#include "run/decode.h"
#include "run/fetch.h"

namespace h5fast {
namespace {

struct Scratch {
  Buffer band;
  std::vector<StoredChunk> chunks, whole_raw_chunks;
  std::vector<int64_t> raw_steps;
};
PerThread<Scratch> thread_scratch;

void locate(Fault& fault, const Part& part, int64_t file) {
  fault.path = part.index->files->path(file);
  fault.dataset = part.name();
}

class Task {
 public:
  Task(const Plan& plan, const ByteSource& source, const TaskContext& context)
      : plan_(plan), source_(source), context_(context) {}

  ~Task() {
    count(counters.chunks_decoded, decoded_);
    count(counters.bytes_decoded, decoded_ * layout_.chunk_bytes);
    count(counters.cache_hits, cache_hits_);
    scratch_.chunks.clear();
    scratch_.whole_raw_chunks.clear();
    scratch_.raw_steps.clear();
    if (decoded_) Pipeline::trim();
  }

  // Returns false if it delivered cached chunks of a version that the file no longer has.
  bool run(int64_t first, int64_t last) {
    try {
      for (int64_t step = first; step < last; ++step) {
        const int64_t number = plan_.chunk(step);
        blaming(number, [&] { sort_out(step, number); });
      }
      if (!scratch_.chunks.empty() && context_.before_decoding) context_.before_decoding();
      fetcher_.in_rounds<StoredChunk>(scratch_.whole_raw_chunks, [&](const auto& chunks) {
        for (const StoredChunk& chunk : chunks) blaming(chunk.number, [&] { read_whole(chunk); });
      });
      fetcher_.read_lines();
      for (int64_t step : scratch_.raw_steps) plan_.for_each_touch(step, fix_up);
      fetcher_.in_rounds<StoredChunk>(scratch_.chunks, [&](auto chunks) { decode_chunks(chunks); });
    } catch (const Fault& fault) {
      // Bytes that make no sense may be another file's.
      if (fault.kind == Fault::Kind::kCorrupt) source_.version();
      throw;
    }
    return source_.version() == version_ || !used_cache_;
  }

 private:
  void blaming(int64_t number, auto&& work) {
    try {
      work();
    } catch (Fault& fault) {
      using enum Fault::Kind;
      if (fault.kind == kChanged || fault.kind == kUnverified || fault.kind == kRemote) throw;
      fault.chunk = part_.corner(number);
      if (!context_.collect) throw;
      locate(fault, part_, part_.file);
      context_.collect(std::move(fault));
    }
  }

  void sort_out(int64_t step, int64_t number) {
    StoredChunk chunk{{}, step, {}};
    if (!part_.find(number, chunk)) return deliver(plan_, step, scatter_fill);
    if (chunk.offset > end_ || chunk.size > end_ - chunk.offset) {
      corrupt("it lies past the end of the file");
    }
    const bool is_raw = layout_.pipeline.skips_all(chunk.mask);
    if (is_raw && !layout_.contiguous) decoder_.check_size("is stored raw in", chunk, chunk.size);
    if (is_raw ? caches_raw_ : caches_) {
      if (const auto cached = cache_.find(key(chunk), context_.caching, plan_, step, chunk.keep)) {
        ++cache_hits_;
        return deliver_cached(chunk, cached);
      }
    }
    if (!is_raw) return scratch_.chunks.push_back(chunk);
    // A check delivers nothing, but must see that the bytes can be read.
    if (chunk.keep || plan_.slabs().empty()) return scratch_.whole_raw_chunks.push_back(chunk);
    want_lines(chunk);
  }

  ChunkKey key(const ChunkEntry& chunk) const {
    return chunk_cache::key_of(part_, chunk, version_);
  }

  void deliver_cached(const StoredChunk& chunk, const chunk_cache::Chunk& cached) {
    used_cache_ = true;
    deliver_decoded(plan_, chunk.step, cached.get());
  }

  // Returns false, having done nothing, unless the cache takes the chunk.
  bool keep_and_deliver(const StoredChunk& chunk, int64_t size, auto&& fill) {
    const auto kept = cache_.add(key(chunk), size, chunk.keep, fill);
    if (kept) deliver_cached(chunk, kept);
    return kept != nullptr;
  }

  void read_whole(const StoredChunk& chunk) {
    const auto read = [&](uint8_t* to) { fetcher_.read_large({chunk.offset, chunk.size, to}); };
    if (chunk.keep && keep_and_deliver(chunk, chunk.size, read)) return;
    if (plan_.slabs().empty()) fetcher_.fetch(chunk.offset, chunk.size);
    want_lines(chunk);
  }

  void want_lines(const StoredChunk& chunk) {
    plan_.for_each_touch(chunk.step,
                         [&](const Touch& touch) { fetcher_.want_lines(touch, chunk.offset); });
    if (!layout_.fixups.empty()) scratch_.raw_steps.push_back(chunk.step);
  }

  void decode_chunks(std::span<StoredChunk> chunks) {
    const bool banded = may_have_bands(plan_, chunks);
    if (!banded && !std::ranges::is_sorted(chunks, {}, &ChunkEntry::offset)) {
      std::ranges::sort(chunks, {}, &ChunkEntry::offset);
    }
    if (!banded) return decode_each(chunks);
    while (!chunks.empty()) {
      const auto band = chunks.first(band_width(plan_, chunks));
      band.size() > 1 ? decode_band(band) : decode_each(band);
      chunks = chunks.subspan(band.size());
    }
  }

  void decode_each(std::span<const StoredChunk> chunks) {
    for_each_stored(chunks, [&](const StoredChunk& chunk, Bytes stored) {
      if (chunk.keep) {
        layout_.pipeline.check_size(stored, chunk.mask, part_.bytes_inside(chunk.number));
        const auto decode = [&](uint8_t* to) { decoder_.decode(chunk, stored, to); };
        if (keep_and_deliver(chunk, layout_.chunk_bytes, decode)) return;
      }
      decoder_.decode_and_deliver(chunk, stored);
    });
  }

  void decode_band(std::span<const StoredChunk> chunks) {
    // The padding keeps the chunks' lines out of each other's cache sets.
    const int64_t spacing = ceil_div(layout_.chunk_bytes, 64) * 64 + 192;
    uint8_t* const band = scratch_.band.get(spacing * chunks.size()).data();
    for_each_stored(chunks, [&](const StoredChunk& chunk, Bytes stored) {
      decoder_.decode(chunk, stored, band + (&chunk - chunks.data()) * spacing);
    });
    const StoragePace::Turn turn(context_.pace);
    deliver_band(plan_, chunks, band, spacing);
  }

  void for_each_stored(std::span<const StoredChunk> chunks, auto&& decode) {
    while (!chunks.empty()) {
      // To name each bad chunk, a failed read must be of one chunk only.
      const Merged merged =
          coalesce(context_.collect ? chunks.first(1) : chunks, hints_.gap, hints_.largest);
      std::optional<Bytes> bytes;
      blaming(chunks[0].number, [&] { bytes = fetcher_.fetch(merged.offset, merged.size); });
      const StoragePace::Turn turn(context_.pace);
      for (const StoredChunk& chunk : chunks.first(bytes ? merged.count : 0)) {
        blaming(chunk.number,
                [&] { decode(chunk, bytes->subspan(chunk.offset - merged.offset, chunk.size)); });
        ++decoded_;
      }
      chunks = chunks.subspan(merged.count);
    }
  }

  const Plan& plan_;
  const ByteSource& source_;
  const TaskContext& context_;
  const Part& part_ = plan_.part;
  const Layout& layout_ = *part_.layout;
  const ReadHints& hints_ = part_.index->files->hints;
  const uint64_t end_ = source_.size();
  Scratch& scratch_ = thread_scratch.get();
  Fetcher fetcher_{source_, hints_, context_.pace};
  Decoder decoder_{plan_};
  chunk_cache::Visit cache_;
  const uint64_t version_ = source_.last_version();
  const bool caches_ = context_.caching.is_on && version_;
  const bool caches_raw_ =
      caches_ && source_.in_memory().empty() && chunk_cache::keeps_raw(*part_.index);
  bool used_cache_ = false;
  int64_t decoded_ = 0, cache_hits_ = 0;
};

}  // namespace

void run_task(const Plan& plan, int64_t first, int64_t last, bool shares_short_reads,
              const TaskContext& context) {
  const Part& part = plan.part;
  Files& files = *part.index->files;
  int64_t file = part.origin;
  try {
    // The file with the link comes first, since a task holds one source at most.
    if (file != part.file) files.open(file)->version();
    file = part.file;
    const auto source = shares_short_reads ? files.open_for_short_reads(file) : files.open(file);
    if (Task(plan, *source, context).run(first, last)) return;
    Task(plan, *source, {{}, context.pace, context.collect}).run(first, last);
  } catch (Fault& fault) {
    locate(fault, part, file);
    throw;
  }
}

}  // namespace h5fast
