#include "device/cgroups.h"

#include <algorithm>
#include <fstream>

#include "base/text.h"

namespace softnpu::device {

std::vector<std::string> cgroup_folders(std::string_view controller, const std::string& root) {
  const std::string mount = std::string(root).append("/sys/fs/cgroup/").append(controller);
  const std::string wanted = std::string(",").append(controller).append(",");
  std::vector<std::string> folders;
  std::ifstream groups(root + "/proc/self/cgroup");
  // A line is ID:CONTROLLERS:PATH, as in 3:cpu,cpuacct:/pod/job.
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (controllers.insert(0, ",").append(",").find(wanted) != std::string::npos) {
      for (size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
        path.resize(end);
        folders.push_back(mount + path);
      }
    }
  }
  return folders;
}

std::optional<int64_t> read_number(const std::string& path, std::string_view key) {
  std::ifstream file(path);
  std::string word;
  while (!key.empty() && file >> word && word != key) {
  }
  return file >> word ? parse_number<int64_t>(word) : std::nullopt;
}

int cores_within_quota(int cores, const std::string& root) {
  // With no quota, version 1 says -1, and version 2 says "max", which reads as 0.
  const auto limit = [&](int64_t quota, int64_t period) {
    if (quota > 0 && period > 0) {
      cores = static_cast<int>(std::min<int64_t>(cores, (quota - 1) / period + 1));
    }
  };
  for (const std::string& folder : cgroup_folders("cpu", root)) {
    limit(read_number(folder + "/cpu.cfs_quota_us").value_or(0),
          read_number(folder + "/cpu.cfs_period_us").value_or(0));
  }
  for (const std::string& folder : cgroup_folders(kUnifiedHierarchy, root)) {
    int64_t quota = 0;
    int64_t period = 0;
    std::ifstream(folder + "/cpu.max") >> quota >> period;
    limit(quota, period);
  }
  return cores;
}

}  // namespace softnpu::device
