#include "storage/local.h"

#include <fcntl.h>
#include <libdeflate.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <thread>

#include "base/counters.h"
#include "base/errors.h"
#include "base/hash.h"
#include "base/lru.h"
#include "base/per_process.h"
#include "base/system.h"

namespace h5fast {
namespace {

// A merged read of this size stays in the CPU's cache until it is used.
constexpr ReadHints kHints{.gap = 8 * kKiB, .largest = 256 * kKiB, .in_flight = 48};

// The tick of the coarsest clock that a file system has.
constexpr int64_t kYoungNs = 2'000'000'000;

[[noreturn]] void changed(const char* how) { throw Fault(Fault::Kind::kChanged, how); }

[[noreturn]] void system_fault(int error) { throw Fault(Fault::Kind::kSystem, "", error); }

struct FileKey {
  const LocalFiles* files;  // they drop their keys before the address can be used again
  int64_t file, copy;
  bool operator==(const FileKey&) const = default;
};

struct OpenFiles : Lru<FileKey, ByteSource> {
  std::atomic<int> descriptors{0};  // those too that were dropped and are still being read
};
PerProcess<OpenFiles> open_files;

int open_descriptor(const std::string& path, OpenFiles& others) {
  // Without O_NONBLOCK, a pipe that took the file's place would block for ever.
  for (int hopeless = 0, flags = O_NONBLOCK;;) {
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | flags), error = errno;
    if (descriptor >= 0) return descriptor;
    if (error == ENOENT || error == ENOTDIR) changed("was removed");
    if (error == EWOULDBLOCK && flags) {
      flags = 0;  // a file server has leased the file, and is being asked to give it up
    } else if ((error == EMFILE || error == ENFILE) && hopeless < 5) {
      // A task holds one descriptor at most, so while any of ours is open, one will come free.
      hopeless = others.descriptors ? 0 : hopeless + 1;
      others.drop_if([](const FileKey&) { return true; });
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    } else if (error != EINTR) {
      system_fault(error);
    }
  }
}

ssize_t pread_or_fail_as_told(int descriptor, uint8_t* to, size_t size, uint64_t offset) {
  static std::atomic<int64_t> calls{0}, readers{0};
  if (const int64_t delay = injected.delay_us) {
    const int64_t now = ++readers, crowd = injected.readers_collide ? now : 1;
    std::this_thread::sleep_for(std::chrono::microseconds(delay * crowd * crowd));
    --readers;
  }
  if (const int error = injected.error_number; error && ++calls % injected.error_every == 0) {
    errno = error;
    return -1;
  }
  if (const size_t most = injected.most_bytes) size = std::min(size, most);
  return pread(descriptor, to, size, static_cast<off_t>(offset));
}

int64_t nanoseconds(const timespec& time) {
  return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
}

// `tar` and Lustre keep whole seconds only.
bool is_same_time(int64_t before, const timespec& now) {
  const auto fraction = static_cast<uint64_t>(before) - static_cast<uint64_t>(nanoseconds(now));
  return fraction == 0 || (now.tv_nsec == 0 && fraction < 1'000'000'000);
}

using RecordedMetadata = std::optional<std::span<const MetadataExtent>>;

class LocalFile final : public ByteSource {
 public:
  LocalFile(std::string path, FileEntry entry, FileSeen& seen, RecordedMetadata metadata,
            int64_t indexed_ns)
      : path_(std::move(path)),
        entry_(entry),
        seen_(seen),
        metadata_(metadata),
        indexed_ns_(indexed_ns) {
    ++others_.descriptors;
  }

  ~LocalFile() override {
    close(descriptor_);
    --others_.descriptors;
  }

  uint64_t size() const override { return entry_.size; }

  uint64_t last_version() const override { return last_version_; }

  uint64_t version() const override {
    const std::optional<FileStatus> now = status_of(descriptor_);
    if (!now && errno == ESTALE) changed("was removed or replaced");
    if (!now) system_fault(errno);
    const std::atomic_ref inode(seen_.inode), ctime(seen_.ctime_ns);
    const int64_t now_ctime = nanoseconds(now->ctime);
    if (inode) require_same(inode, ctime, *now);
    if (now->size != entry_.size || !is_same_time(entry_.mtime_ns, now->mtime)) {
      changed("was changed");
    }
    // Not so on its first use; or if it was renamed, unlinked, given other permissions, or
    // rewritten in disguise.
    const bool is_as_seen = inode == now->inode && ctime == now_ctime && now->links > 0;
    // The file itself shows no sign of a folder that was swapped, so its path is followed once a
    // second. `time` needs no system call.
    if (const time_t second = time(nullptr); !is_as_seen || second != path_followed_at_) {
      if (const auto named = status_of(path_)) {
        require_same(now->inode, now_ctime, *named);
      } else if (errno == ENOENT || errno == ENOTDIR) {
        changed("was removed");
      }
      path_followed_at_ = second;
    }
    if (is_as_seen) return version_of(now->inode, now_ctime);

    uint8_t header[kHeaderBytes];
    const size_t size = std::min<size_t>(kHeaderBytes, entry_.size);
    read_one({0, size, header});
    if (libdeflate_crc32(0, header, size) != entry_.header_hash) changed("was changed");
    const int64_t known = ctime;
    if (known < 0 ? now_ctime > -known : known && !is_same_time(known, now->ctime)) {
      verify_metadata();
    }
    ctime = now_ctime;
    inode = now->inode;
    return version_of(now->inode, now_ctime);
  }

  // Storage is asked for all the extents before any is waited for, so that cold ones overlap.
  void read(std::span<const Extent> extents) const override {
    std::vector<Extent> started;
    bool overlaps = extents.size() > 1 && !injected.any();
    for (const Extent& each : extents) {
      const EarlyRead early = overlaps ? read_or_start(descriptor_, each.to, each.size, each.offset)
                                       : EarlyRead::kUnsupported;
      overlaps = early != EarlyRead::kUnsupported;
      if (!overlaps) read_one(each);
      if (early == EarlyRead::kStarted) started.push_back(each);
    }
    count(counters.reads_overlapped, std::ssize(started));
    for (const Extent& each : started) read_one(each);
  }

 private:
  uint64_t version_of(int64_t inode, int64_t ctime) const {
    const uint64_t version =
        hash_of(entry_hash_, inode, ctime, ctime > indexed_ns_ - kYoungNs ? indexed_ns_ : 0);
    if (last_version_ != version) last_version_ = version;
    return version;
  }

  void verify_metadata() const {
    if (!metadata_) throw Fault(Fault::Kind::kUnverified, "may have been rewritten");
    std::vector<uint8_t> bytes;
    for (const auto& [offset, size, crc32] : *metadata_) {
      require(size <= kMaxMetadataExtentBytes && offset <= static_cast<uint64_t>(entry_.size),
              "corrupt index: a metadata extent is out of range");
      bytes.resize(size);
      read_one({offset, size, bytes.data()});
      if (libdeflate_crc32(0, bytes.data(), size) != crc32) changed("was changed");
    }
  }

  void require_same(int64_t inode, int64_t ctime, const FileStatus& now) const {
    if (inode == now.inode) return;
    if (!is_same_time(ctime, now.ctime) || keeps_inode_numbers(path_)) changed("was replaced");
  }

  void read_one(const Extent& extent) const {
    constexpr uint64_t kMostInOneCall = 1024 * kMiB;
    for (uint64_t done = 0; done < extent.size;) {
      const ssize_t got =
          pread_or_fail_as_told(descriptor_, extent.to + done,
                                std::min(extent.size - done, kMostInOneCall), extent.offset + done);
      if (got == 0) corrupt("the file ends too early");
      if (got < 0 && errno != EINTR) system_fault(errno);
      if (got > 0) done += got;
    }
  }

  const std::string path_;
  const FileEntry entry_;
  FileSeen& seen_;
  const RecordedMetadata metadata_;
  const int64_t indexed_ns_;
  const uint64_t entry_hash_ =
      hash_of(std::hash<std::string>()(path_), entry_.size, entry_.mtime_ns, entry_.header_hash);
  mutable std::atomic<uint64_t> last_version_{0};
  OpenFiles& others_ = open_files.get();
  mutable std::atomic<time_t> path_followed_at_{time(nullptr)};
  const int descriptor_ = open_descriptor(path_, others_);
};

}  // namespace

LocalFiles::LocalFiles(std::string folder, Bytes paths, std::span<const FileEntry> entries,
                       std::span<FileSeen> seen, int64_t indexed_ns)
    : ListedFiles(kHints, std::move(folder), paths, entries), seen_(seen), indexed_ns_(indexed_ns) {
  require(seen.size() == entries.size(), "each file needs a record of what was seen");
}

void LocalFiles::set_metadata_extents(std::span<const ExtentRange> ranges,
                                      std::span<const MetadataExtent> extents) {
  require(ranges.size() == seen_.size(), "ranges must have one record for each file");
  extent_ranges_ = ranges;
  extents_ = extents;
}

void LocalFiles::close() {
  open_files.get().drop_if([this](const FileKey& key) { return key.files == this; });
}

// Each read writes to the kernel's record of its descriptor, and passing that from core to core
// takes longer than a short read. So each CPU has its own, unless there are files enough to keep
// threads apart.
std::shared_ptr<const ByteSource> LocalFiles::open_for_short_reads(int64_t file) {
  constexpr int64_t kMostDescriptors = 32;
  const int64_t copies = ceil_div(kMostDescriptors, std::max<int64_t>(std::ssize(seen_), 1));
  count(counters.tasks_on_own_descriptor, copies > 1);
  return open(file, current_cpu() % copies);
}

std::shared_ptr<const ByteSource> LocalFiles::open(int64_t file, int64_t copy) {
  const FileKey key{this, file, copy};
  if (auto found = open_files.get().find(key)) return found;
  const FileEntry checked = entry(file);
  RecordedMetadata metadata;
  if (!extent_ranges_.empty() && extent_ranges_[file].end >= 0) {
    const auto [begin, end] = extent_ranges_[file];
    require(begin >= 0 && begin <= end && end <= std::ssize(extents_),
            "corrupt index: a file's metadata extents are out of range");
    metadata = extents_.subspan(begin, end - begin);
  }
  const auto opened =
      std::make_shared<const LocalFile>(path(file), checked, seen_[file], metadata, indexed_ns_);
  opened->version();  // or a stranger could be kept
  // The limit may be lowered at any time; most descriptors are left to the program.
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  open_files.get().add(key, opened, 1, std::clamp<rlim_t>(limit.rlim_cur / 8, 2, 512));
  return opened;
}

}  // namespace h5fast
