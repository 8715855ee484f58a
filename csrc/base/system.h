// All that differs between operating systems. The rest of the core uses only POSIX and C++20.
//
// Each function has a branch that is right on any POSIX system, macOS included, and some have a
// better one for Linux. Defining H5FAST_PORTABLE takes the former on Linux too, so that tests can
// run them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <ctime>
#include <optional>
#include <string>

namespace h5fast {

// Only a hint. `memory` starts at a page boundary.
void advise_huge_pages(void* memory, size_t size);

// Zeros that forked processes share, and that cost memory only once touched. Null if it fails.
// Unless `descriptor` is -1, it maps that memory file, which it first extends to `size`.
void* map_shared(size_t size, int descriptor);

// Linux's `memfd_create` with close-on-exec, which some builds of Python omit from `os`. Returns
// the descriptor, or -1 and sets `errno`. Returns no value on other systems.
std::optional<int> create_memory_file(const char* name);

// Processes that get the same number here mean the same by a process id.
uint64_t process_id_space();

// A `pread` that does not wait. What is not in the page cache is asked of storage, so that a later
// `pread` finds it there or on its way. Only Linux can do that, and not on every file system.
enum class EarlyRead { kDone, kStarted, kUnsupported };
EarlyRead read_or_start(int descriptor, void* to, size_t size, uint64_t offset);

struct FileStatus {
  int64_t inode, links, size;
  timespec mtime, ctime;
};

// If there is none, `errno` says why.
std::optional<FileStatus> status_of(int descriptor);
std::optional<FileStatus> status_of(const std::string& path);

// Whether a file keeps its inode number while nobody has it open. FUSE, SMB and FAT may make up a
// new one.
bool keeps_inode_numbers(const std::string& path);

// The number of the CPU that this thread runs on; always 0 except on Linux.
int current_cpu();

// A count that rises when this thread sleeps. Except on Linux, other threads raise it too.
long times_slept();

// glibc allocates a thread's `thread_local` data on first use, the C++ runtime's too, and ends the
// process if it cannot. So a thread is started only while memory is left, and first of all uses it.
bool has_room_for_thread();
void prepare_thread();

}  // namespace h5fast
