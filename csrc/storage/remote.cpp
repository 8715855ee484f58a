#include "storage/remote.h"

#include <fcntl.h>
#include <unistd.h>

#include <system_error>
#include <utility>

#include "base/hash.h"
#include "base/per_process.h"
#include "base/pool.h"

namespace h5fast {
namespace {

// Python merges and splits the extents of all orders into requests, so few are merged here.
constexpr ReadHints kOrdered{
    .gap = 8 * kKiB, .largest = 4 * kMiB, .in_flight = 32, .is_remote = true};
constexpr ReadHints kInMemory{.gap = 8 * kKiB, .largest = 256 * kKiB, .in_flight = 1};

struct Mailbox {
  Mailbox() {
    if (pipe(ends) < 0) throw std::system_error(errno, std::generic_category());
    for (const int end : ends) {
      fcntl(end, F_SETFD, FD_CLOEXEC);
      fcntl(end, F_SETFL, O_NONBLOCK);
    }
  }
  ~Mailbox() {
    for (const int end : ends) close(end);
  }

  int ends[2];  // of a pipe, which holds one byte while there are orders
  std::mutex mutex;
  std::vector<std::shared_ptr<Order>> orders;
};
PerProcess<Mailbox> mailboxes;

void post(std::shared_ptr<Order> order) {
  Mailbox& box = mailboxes.get();
  const std::lock_guard lock(box.mutex);
  box.orders.push_back(std::move(order));
  if (box.orders.size() == 1) std::ignore = write(box.ends[1], "", 1);
}

class RemoteFile final : public ByteSource {
 public:
  RemoteFile(int64_t owner, uint64_t access, std::string path, FileEntry entry, Bytes contents)
      : owner_(owner),
        path_(std::move(path)),
        entry_(entry),
        contents_(contents),
        version_(
            hash_of(access, hash_of_range(path_), entry.size, entry.mtime_ns, entry.header_hash)) {}

  uint64_t size() const override { return entry_.size; }
  uint64_t version() const override { return version_; }
  uint64_t last_version() const override { return version_; }
  Bytes in_memory() const override { return contents_; }

  void read(std::span<const Extent> extents) const override {
    if (contents_.empty()) {
      const auto order = std::make_shared<Order>(owner_, path_, entry_, extents);
      if (order->is_open()) post(order);
      return order->wait();
    }
    for (const Extent& each : extents) std::memcpy(each.to, &contents_[each.offset], each.size);
  }

 private:
  const int64_t owner_;
  const std::string path_;
  const FileEntry entry_;
  const Bytes contents_;
  const uint64_t version_;
};

}  // namespace

Order::Order(int64_t owner_in, std::string path_in, FileEntry file_in,
             std::span<const Extent> wanted)
    : owner(owner_in),
      path(std::move(path_in)),
      file(file_in),
      extents(wanted.begin(), wanted.end()) {
  for (const Extent& each : extents) missing_ += each.size;
  is_open_ = missing_ > 0;
}

void Order::fill(size_t extent, uint64_t offset, Bytes bytes) {
  const Extent& wanted = extents.at(extent);
  const uint64_t skipped = offset - wanted.offset;
  require(skipped <= wanted.size && bytes.size() <= wanted.size - skipped,
          "these bytes were not ordered");
  std::unique_lock lock(mutex_);
  if (!is_open_) return;
  std::ranges::copy(bytes, wanted.to + skipped);
  if (missing_ -= bytes.size()) return;
  is_open_ = false;
  lock.unlock();
  closed_.notify_one();
}

void Order::fail(int error_number, const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (!is_open_) return;
  fault_.emplace(Fault::Kind::kRemote, cause, error_number);
  is_open_ = false;
  closed_.notify_one();
}

void Order::wait() {
  std::unique_lock lock(mutex_);
  while (!closed_.wait_for(lock, std::chrono::milliseconds(50), [&] { return !is_open_; })) {
    if (job_has_stopped && *job_has_stopped) {
      is_open_ = false;
      throw std::invalid_argument("the job was cancelled");
    }
  }
  if (fault_) throw *fault_;
}

int mailbox::descriptor() { return mailboxes.get().ends[0]; }

std::vector<std::shared_ptr<Order>> mailbox::take() {
  Mailbox& box = mailboxes.get();
  const std::lock_guard lock(box.mutex);
  char signal;
  std::ignore = read(box.ends[0], &signal, 1);
  return std::exchange(box.orders, {});
}

RemoteFiles::RemoteFiles(std::string folder, Bytes paths, std::span<const FileEntry> entries,
                         int64_t owner, uint64_t access, std::vector<Bytes> contents)
    : ListedFiles(contents.empty() ? kOrdered : kInMemory, std::move(folder), paths, entries),
      owner_(owner),
      access_(access),
      contents_(std::move(contents)) {
  require(contents_.empty() || contents_.size() == entries.size(), "each file needs its contents");
}

std::shared_ptr<const ByteSource> RemoteFiles::open(int64_t file) {
  const FileEntry checked = entry(file);
  const Bytes contents = contents_.empty() ? Bytes() : contents_[file];
  require(contents_.empty() || std::ssize(contents) == checked.size, "the index is damaged");
  return std::make_shared<RemoteFile>(owner_, access_, path(file), checked, contents);
}

}  // namespace h5fast
