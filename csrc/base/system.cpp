#include "base/system.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <exception>
#include <string_view>

#ifdef __APPLE__
#include <sys/mount.h>
#else
#include <sys/syscall.h>
#include <sys/vfs.h>
#endif

#if defined(__linux__) && !defined(H5FAST_PORTABLE)
#define H5FAST_LINUX
#endif

namespace h5fast {
namespace {

FileStatus portable(const struct stat& status) {
#ifdef __APPLE__
  const timespec mtime = status.st_mtimespec, ctime = status.st_ctimespec;
#else
  const timespec mtime = status.st_mtim, ctime = status.st_ctim;
#endif
  return {static_cast<int64_t>(status.st_ino), static_cast<int64_t>(status.st_nlink),
          status.st_size, mtime, ctime};
}

}  // namespace

void advise_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t size) {
#ifdef H5FAST_LINUX
  madvise(memory, size, MADV_HUGEPAGE);
#endif
}

void* map_shared(size_t size, int descriptor) {
  if (descriptor >= 0 && ftruncate(descriptor, static_cast<off_t>(size))) return nullptr;
  const int flags = MAP_SHARED | MAP_NORESERVE | (descriptor < 0 ? MAP_ANONYMOUS : 0);
  void* const memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (memory == MAP_FAILED) return nullptr;
#ifdef H5FAST_LINUX
  madvise(memory, size, MADV_DONTDUMP);  // a core dump would touch every page
#endif
  return memory;
}

std::optional<int> create_memory_file([[maybe_unused]] const char* name) {
#ifdef H5FAST_LINUX
  return memfd_create(name, MFD_CLOEXEC);
#else
  return {};
#endif
}

uint64_t process_id_space() {
#ifdef H5FAST_LINUX
  if (const auto status = status_of("/proc/self/ns/pid")) return status->inode;
#endif
  return 0;
}

#ifdef H5FAST_LINUX
EarlyRead read_or_start(int descriptor, void* to, size_t size, uint64_t offset) {
  const iovec place{to, size};
  const ssize_t got = preadv2(descriptor, &place, 1, static_cast<off_t>(offset), RWF_NOWAIT);
  if (got < 0 && errno != EAGAIN) return EarlyRead::kUnsupported;
  return static_cast<size_t>(got) == size ? EarlyRead::kDone : EarlyRead::kStarted;
}
#else
EarlyRead read_or_start(int, void*, size_t, uint64_t) { return EarlyRead::kUnsupported; }
#endif

std::optional<FileStatus> status_of(int descriptor) {
  struct stat status;
#if defined(H5FAST_LINUX) && (defined(__x86_64__) || defined(__aarch64__))
  // Some releases of glibc make `fstat` a slower call, which looks up an empty path.
  if (syscall(SYS_fstat, descriptor, &status)) return {};
#else
  if (fstat(descriptor, &status)) return {};
#endif
  return portable(status);
}

std::optional<FileStatus> status_of(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status)) return {};
  return portable(status);
}

// POSIX has no way to ask for the kind of a file system.
bool keeps_inode_numbers(const std::string& path) {
  struct statfs system;
  if (statfs(path.c_str(), &system)) return true;
#ifdef __APPLE__
  const std::string_view kind = system.f_fstypename;
  return kind.find("fuse") == kind.npos && kind != "smbfs" && kind != "msdos" && kind != "exfat";
#else
  constexpr uint32_t kFuse = 0x65735546, kCifs = 0xff534d42, kSmb2 = 0xfe534d42, kFat = 0x4d44,
                     kExfat = 0x2011bab0;
  const auto kind = static_cast<uint32_t>(system.f_type);
  return kind != kFuse && kind != kCifs && kind != kSmb2 && kind != kFat && kind != kExfat;
#endif
}

int current_cpu() {
#ifdef H5FAST_LINUX
  return std::max(sched_getcpu(), 0);
#else
  return 0;
#endif
}

long times_slept() {
  rusage usage{};
#ifdef H5FAST_LINUX
  getrusage(RUSAGE_THREAD, &usage);
#else
  getrusage(RUSAGE_SELF, &usage);
#endif
  return usage.ru_nvcsw;
}

bool has_room_for_thread() {
  // Its stack, and as much again for what other threads take while it starts.
  constexpr size_t kRoom = 32 << 20;
  void* room = mmap(nullptr, kRoom, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return room != MAP_FAILED && munmap(room, kRoom) == 0;
}

void prepare_thread() {
  // All of a library's `thread_local` data is allocated at once.
  [[maybe_unused]] static thread_local volatile int ours;
  ours = std::uncaught_exceptions();
}

}  // namespace h5fast
