#include "device/memory/usage_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <mutex>

#include "device/settings.h"

namespace softnpu::device {
namespace {

class UsageFile {
 public:
  explicit UsageFile(const std::string& folder) {
    reserved_.fill(-1);
    const std::string path = folder + '/' + std::to_string(owner_);
    descriptor_ = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0600);
    unlink(path.c_str());
  }

  void change(int device, int64_t amount) {
    if (getpid() == owner_ && device < std::ssize(ids_)) {
      const std::lock_guard lock(mutex_);
      int64_t& reserved = reserved_[ids_[device]];
      reserved = std::max<int64_t>(reserved, 0) + amount;
      write();
    }
  }

 private:
  bool write() const {
    return pwrite(descriptor_, reserved_.data(), sizeof(reserved_), 0) == sizeof(reserved_);
  }

  pid_t owner_ = getpid();  // a forked child leaves the file alone
  std::vector<int> ids_ = read_visible_devices();
  std::mutex mutex_;
  std::array<int64_t, kMaxDevices> reserved_{};
  int descriptor_ = -1;
};

// Never destroyed: memory is freed until the process is gone.
UsageFile* usage_file() {
  static UsageFile* const file = []() -> UsageFile* {
    const char* folder = std::getenv("SOFTNPU_PROCESS_DIR");
    return folder == nullptr || *folder == '\0' ? nullptr : new UsageFile(folder);
  }();
  return file;
}

}  // namespace

void publish_usage(int device, int64_t change) {
  if (UsageFile* file = usage_file()) {
    file->change(device, change);
  }
}

}  // namespace softnpu::device
