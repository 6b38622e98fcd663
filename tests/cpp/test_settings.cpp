#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "check.h"
#include "device/cgroups.h"
#include "device/memory/allocator_config.h"
#include "device/memory/host_memory.h"
#include "device/settings.h"
#include "variable.h"

namespace softnpu::device {
namespace {

using test::Variable;

Settings settings_with(const char* name, const char* value) {
  const Variable set(name, value);
  return read_settings();
}

std::vector<int> visible(const char* list) {
  const Variable set("ASCEND_RT_VISIBLE_DEVICES", list);
  return read_visible_devices();
}

TEST(sizes_are_read_as_people_type_them) {
  for (const char* text : {"16GB", "16 GiB", "16g", " 16 gb ", "16Gi", "16384M", "17179869184"}) {
    CHECK(parse_size(text) == 16 * kGiB);
  }
  CHECK(parse_size("1.5k") == 1536);
  for (const char* text : {"", "g", "-1g", "1x", "1gg", "1.2.3g", "1e3", "9999999999999t", "1 i"}) {
    CHECK(!parse_size(text));
  }
}

TEST(sizes_print_as_on_the_card) {
  CHECK(format_size(1024) == "1024 bytes");
  CHECK(format_size(1536) == "1.50 KiB");
  CHECK(format_size(kMiB) == "1024.00 KiB");
  CHECK(format_size(20 * kMiB) == "20.00 MiB");
  CHECK(format_size(64 * kGiB) == "64.00 GiB");
}

TEST(settings_ignore_case_and_spaces) {
  const Settings chosen = settings_with("SOFTNPU_CHIP", " ascend910b4 ");
  CHECK(chosen.chip_name == "Ascend910B4" && chosen.chip->code == 224);
  CHECK(chosen.memory == 32 * kGiB);
  CHECK(settings_with("SOFTNPU_CHIP", "ascend950pr_9579").chip_name == "Ascend950PR_9579");
  CHECK(!settings_with("SOFTNPU_RULES", "OFF ").card_rules);
  CHECK(settings_with("SOFTNPU_ISA", "Portable").isa == kernels::Isa::kPortable);
  CHECK(settings_with("SOFTNPU_ISA", "avx512").isa == kernels::best_isa());
  CHECK(settings_with("SOFTNPU_MEMORY", "128MiB").memory == 128 * kMiB);
}

TEST(settings_that_are_bad_list_what_they_take) {
  CHECK_THROWS("'Ascend9I0B', but it takes one of: Ascend910PremiumA, ",
               settings_with("SOFTNPU_CHIP", "Ascend9I0B"));
  CHECK_THROWS("card, off", settings_with("SOFTNPU_RULES", "strict"));
  CHECK_THROWS("such as 128MiB", settings_with("SOFTNPU_MEMORY", "16"));
  CHECK_THROWS("'a?b'", settings_with("SOFTNPU_ISA", "a\377b"));
  CHECK_THROWS("8, 32", settings_with("STREAMS_PER_DEVICE", "16"));
  CHECK_THROWS("INF_NAN_MODE_FORCE_DISABLE=1", settings_with("INF_NAN_MODE_ENABLE", "0"));
  const Variable devices("SOFTNPU_DEVICES", "33");
  CHECK_THROWS("from 0 to 32", read_visible_devices());
}

TEST(settings_select_visible_devices) {
  CHECK(visible("1, 3,7") == std::vector{1, 3, 7});
  CHECK(visible("0,2,8,3") == std::vector{0, 2});
  for (const char* none : {"", "3,1", "1,1", "-1", "all"}) {
    CHECK(visible(none).empty());
  }
}

TEST(allocator_config_is_parsed) {
  const AllocatorConfig config = parse_allocator_config(
      "max_split_size_mb:64, expandable_segments : True,roundup_power2_divisions:[4:2,16:8,>:4],");
  CHECK(config.max_split_size == 64 * kMiB && config.expandable_segments);
  const auto& divisions = config.roundup_divisions;
  CHECK(divisions[0] == 2 && divisions[2] == 2 && divisions[3] == 0 && divisions[4] == 8);
  CHECK(divisions[5] == 4 && divisions[15] == 4);
  CHECK_THROWS("unrecognized key 'backend'", parse_allocator_config("backend:native"));
  CHECK_THROWS("True or False", parse_allocator_config("expandable_segments"));
  CHECK_THROWS("from 0 to 16", parse_allocator_config("base_addr_aligned_kb:17"));
  CHECK_THROWS("power of two", parse_allocator_config("roundup_power2_divisions:[3:2]"));
  CHECK_THROWS("from 0 to 1", parse_allocator_config("per_process_memory_fraction:nan"));
  const Variable own("PYTORCH_NPU_ALLOC_CONF", "page_size:1g");
  const Variable general("PYTORCH_ALLOC_CONF", "page_size:1g");
  CHECK_THROWS("only one", read_allocator_config());
}

TEST(memory_and_cores_are_the_least_of_the_host_and_its_control_groups) {
  std::string root = std::filesystem::temp_directory_path() / "softnpu-XXXXXX";
  CHECK(mkdtemp(root.data()) != nullptr);
  const auto write = [&](const std::string& path, const char* text) {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text;
  };
  CHECK(physical_room(root).limit.empty());
  write("/proc/meminfo", "MemTotal: 999999 kB\nMemAvailable:   204800 kB\n");
  write("/proc/self/cgroup", "4:memory:/old\n0::/pod/job\n");
  write("/sys/fs/cgroup/pod/job/memory.max", "max\n");
  constexpr int64_t kHeadroom = 64 * kMiB;
  CHECK(physical_room(root).bytes == 200 * kMiB - kHeadroom);
  CHECK(physical_room(root).limit == "the host's memory");

  write("/sys/fs/cgroup/pod/memory.max", "90009000\n");
  write("/sys/fs/cgroup/pod/memory.current", "5000\n");
  write("/sys/fs/cgroup/pod/memory.stat", "anon 1\ninactive_file 300\nactive_file 20\n");
  CHECK(physical_room(root).bytes == 90'004'320 - kHeadroom);
  CHECK(physical_room(root).limit == "the container's memory limit");

  write("/sys/fs/cgroup/memory/old/memory.limit_in_bytes", "80001000\n");
  write("/sys/fs/cgroup/memory/old/memory.usage_in_bytes", "400\n");
  CHECK(physical_room(root).bytes == 80'000'600 - kHeadroom);
  write("/sys/fs/cgroup/memory/old/memory.usage_in_bytes", "80000000\n");
  CHECK(physical_room(root).bytes == 0);

  write("/proc/self/cgroup", "5:cpuset:/other\n3:cpu,cpuacct:/old\n0::/pod/job\n");
  write("/sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  write("/sys/fs/cgroup/cpu/old/cpu.cfs_quota_us", "-1\n");
  write("/sys/fs/cgroup/cpu/old/cpu.cfs_period_us", "100000\n");
  write("/sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "100000\n");
  write("/sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "100000\n");
  CHECK(cores_within_quota(64, root) == 64);
  write("/sys/fs/cgroup/pod/cpu.max", "400000 100000\n");
  CHECK(cores_within_quota(64, root) == 4);
  CHECK(cores_within_quota(3, root) == 3);
  write("/sys/fs/cgroup/cpu/old/cpu.cfs_quota_us", "150000\n");
  CHECK(cores_within_quota(64, root) == 2);
  write("/sys/fs/cgroup/cpu.max", "5000 100000\n");  // as a container sees its own group
  CHECK(cores_within_quota(64, root) == 1);
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace softnpu::device
