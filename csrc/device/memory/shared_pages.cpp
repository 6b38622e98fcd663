#include "device/memory/shared_pages.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <map>
#include <random>
#include <system_error>

#include "base/fork_safe_mutex.h"
#include "base/rounding.h"
#include "base/sizes.h"
#include "base/text.h"
#include "device/memory/host_memory.h"

namespace softnpu::device {
namespace {

constexpr int64_t kFirstPage = kTiB;  // in the file, after the slots
constexpr int64_t kSlots = kFirstPage / sizeof(int64_t);
constexpr std::string_view kFileName = "softnpu-";

const int64_t kPage = sysconf(_SC_PAGESIZE);

void check(bool succeeded, const char* what) {
  if (!succeeded) {
    throw std::system_error(errno, std::generic_category(), what);
  }
}

int64_t position_of_slot(int64_t slot) {
  if (slot < 0 || slot >= kSlots) {
    throw std::runtime_error("not a slot of shared NPU memory: " + std::to_string(slot));
  }
  return slot * static_cast<int64_t>(sizeof(int64_t));
}

// Note [Writes during a move]: a queue pickles on a thread of its own while the program computes.
// A write between copying a page and remapping it would be lost, so the pages are read-only for
// that time, and a thread that faults on them waits and tries again. A true fault repeats until
// the retries are spent, and then goes to the handler that was there before.
constexpr int kRetries = 4096;
std::atomic<bool> moving = false;
std::atomic<int> retries_left = 0;
struct sigaction earlier_action;

void wait_for_move(int number, siginfo_t* code, void* /*context*/) {
  while (moving) {
    sched_yield();
  }
  if (code->si_code != SEGV_ACCERR || --retries_left < 0) {
    sigaction(number, &earlier_action, nullptr);
    if (code->si_code <= 0) {
      raise(number);  // it was sent, and will not repeat by itself
    }
  }
}

void catch_writes() {
  struct sigaction action{};
  struct sigaction replaced{};
  action.sa_sigaction = wait_for_move;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  retries_left = kRetries;
  sigaction(SIGSEGV, &action, &replaced);
  if (replaced.sa_sigaction != wait_for_move) {
    earlier_action = replaced;
  }
}

// The raw call, since a sanitizer would object to the gaps between blocks.
bool copy_to_file(int file, int64_t first, int64_t end) {
  for (int64_t done = 0; first < end; first += done) {
    done = syscall(SYS_pwrite64, file, pointer(first), end - first, kFirstPage + first);
    if (done <= 0) {
      return false;
    }
  }
  return true;
}

void move_to_file(int64_t first, int64_t end) {
  const int file = SharedFile::own()->descriptor();
  const size_t length = end - first;
  catch_writes();
  moving = true;
  const bool moved = mprotect(pointer(first), length, PROT_READ) == 0 &&
                     copy_to_file(file, first, end) &&
                     mmap(pointer(first), length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                          file, kFirstPage + first) != MAP_FAILED;
  if (!moved) {
    mprotect(pointer(first), length, PROT_READ | PROT_WRITE);
  }
  moving = false;
  check(moved, "cannot share NPU memory");
}

struct Ends {
  ForkSafeMutex mutex;
  std::map<int64_t, int> ranges;  // by page: how many shared ranges start or end in it
};

Ends& ends = *new Ends;

struct Extent {
  explicit Extent(std::span<std::byte> bytes)
      : start(reinterpret_cast<int64_t>(bytes.data())),
        end(start + std::ssize(bytes)),
        first_page(round_down(start, kPage)),
        last_page(round_down(end - 1, kPage)) {}

  int64_t start, end, first_page, last_page;
};

}  // namespace

const std::shared_ptr<SharedFile>& SharedFile::own() {
  static const auto& file = *new std::shared_ptr([] {
    std::random_device random;
    const std::string name = std::to_string(random()) + std::to_string(random());
    const int descriptor = memfd_create((std::string(kFileName) + name).c_str(), MFD_CLOEXEC);
    check(descriptor >= 0, "cannot create shared NPU memory");
    return std::make_shared<SharedFile>(
        descriptor, std::to_string(getpid()) + "," + std::to_string(descriptor) + "," + name);
  }());
  return file;
}

std::shared_ptr<SharedFile> SharedFile::open(const std::string& handle) {
  static auto& opened = *new std::map<std::string, std::weak_ptr<SharedFile>>;
  const std::vector<std::string_view> parts = comma_items(handle);
  if (parts.size() != 3 || !parse_number<int>(parts[0]) || !parse_number<int>(parts[1])) {
    throw std::runtime_error("not a handle of shared NPU memory: " + in_quotes(handle));
  }
  const std::lock_guard lock(ends.mutex);
  std::erase_if(opened, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<SharedFile> file = opened[handle].lock();
  if (file == nullptr) {
    // The random name guards against a later process that has reused the process id.
    const std::string path = "/proc/" + std::string(parts[0]) + "/fd/" + std::string(parts[1]);
    const std::string name = "/memfd:" + std::string(kFileName) + std::string(parts[2]);
    std::error_code unreadable;
    const bool found = std::filesystem::read_symlink(path, unreadable) == name + " (deleted)";
    const int descriptor = found ? ::open(path.c_str(), O_RDWR | O_CLOEXEC) : -1;
    if (descriptor < 0) {
      throw std::runtime_error("cannot open the NPU memory that process " + std::string(parts[0]) +
                               " shared. It must still be running, as this user on this host");
    }
    opened[handle] = file = std::make_shared<SharedFile>(descriptor, handle);
  }
  return file;
}

SharedFile::~SharedFile() { close(descriptor_); }

int64_t SharedFile::new_slot() {
  static std::atomic<int64_t> next = 0;
  return next++;
}

int64_t SharedFile::read(int64_t slot) const {
  int64_t value = 0;
  check(pread(descriptor_, &value, sizeof value, position_of_slot(slot)) >= 0,
        "cannot read shared NPU memory");
  return value;
}

void SharedFile::write(int64_t slot, int64_t value) const {
  check(pwrite(descriptor_, &value, sizeof value, position_of_slot(slot)) >= 0,
        "cannot write shared NPU memory");
}

std::shared_ptr<std::byte> SharedFile::map(int64_t address, int64_t nbytes) const {
  struct stat file{};
  fstat(descriptor_, &file);
  const int64_t limit = file.st_size - kFirstPage;
  if (address < 0 || address > limit || nbytes <= 0 || nbytes > limit - address) {
    throw std::runtime_error("the handle's process has shared no such NPU memory");
  }
  const int64_t lead = address % kPage;
  void* mapped = mmap(nullptr, lead + nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_,
                      kFirstPage + address - lead);
  check(mapped != MAP_FAILED, "cannot map shared NPU memory");
  return {static_cast<std::byte*>(mapped) + lead,
          [=](std::byte* /*bytes*/) { munmap(mapped, lead + nbytes); }};
}

void share_pages(std::span<std::byte> bytes) {
  const Extent extent(bytes);
  const std::lock_guard lock(ends.mutex);
  // Another process may be writing a page that is shared already.
  const int64_t first = extent.first_page + (ends.ranges.contains(extent.first_page) ? kPage : 0);
  const int64_t end = extent.last_page + (ends.ranges.contains(extent.last_page) ? 0 : kPage);
  if (first < end) {
    move_to_file(first, end);
  }
  ++ends.ranges[extent.first_page];
  ++ends.ranges[extent.last_page];
}

// A page that also holds other blocks stays in the file.
void unshare_pages(std::span<std::byte> bytes) {
  const Extent extent(bytes);
  const std::lock_guard lock(ends.mutex);
  for (const int64_t page : {extent.first_page, extent.last_page}) {
    if (--ends.ranges[page] == 0) {
      ends.ranges.erase(page);
    }
  }
  const int64_t first = round_up(extent.start, kPage);
  const int64_t length = round_down(extent.end, kPage) - first;
  if (length > 0 &&
      mmap(pointer(first), length, PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) != MAP_FAILED) {
    madvise(pointer(first), length, MADV_HUGEPAGE);
    fallocate(SharedFile::own()->descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              kFirstPage + first, length);
  }
}

}  // namespace softnpu::device
