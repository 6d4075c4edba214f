// What the machine and the process's cgroups allow.

#include <hwy/timer.h>
#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "backend/cpu/cpu_backend.h"

namespace strait {
namespace {

using Path = std::filesystem::path;

// The number that a file starts with. A limit that is not set reads "max", which gives none.
std::optional<int64_t> read_number(const Path& file, int skipped_words = 0) {
  std::ifstream in(file);
  for (std::string word; skipped_words > 0; --skipped_words) in >> word;
  int64_t number = 0;
  return in >> number ? std::optional(number) : std::nullopt;
}

// The number after `key` in a file of keys and numbers, or 0.
int64_t read_field(const Path& file, std::string_view key) {
  std::ifstream in(file);
  std::string word;
  while (in >> word && word != key) continue;
  int64_t number = 0;
  in >> number;
  return number;
}

// The folders of the process's cgroup and of all above it, in version 2 and in version 1.
std::vector<Path> cgroup_folders(const std::string& controller) {
  std::vector<Path> folders;
  std::ifstream in("/proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(in, id, ':') &&
                                           std::getline(in, controllers, ':') &&
                                           std::getline(in, group);) {
    const bool listed = ("," + controllers + ",").find("," + controller + ",") != std::string::npos;
    if (!controllers.empty() && !listed) continue;
    folders.push_back(Path("/sys/fs/cgroup") / controllers);
    for (const Path& part : Path(group).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

int64_t available_memory() {
  int64_t bytes = read_field("/proc/meminfo", "MemAvailable:") * 1024;
  for (const Path& folder : cgroup_folders("memory")) {
    const auto respect = [&](const char* limit_file, const char* use_file,
                             const std::string& prefix) {
      const std::optional<int64_t> limit = read_number(folder / limit_file);
      if (!limit) return;
      // Cached files count as use, but the kernel drops them on demand.
      const int64_t cached = read_field(folder / "memory.stat", prefix + "active_file") +
                             read_field(folder / "memory.stat", prefix + "inactive_file");
      const int64_t used = read_number(folder / use_file).value_or(0) - cached;
      bytes = std::min(bytes, *limit - std::clamp<int64_t>(used, 0, *limit));
    };
    respect("memory.max", "memory.current", "");
    respect("memory.limit_in_bytes", "memory.usage_in_bytes", "total_");
  }
  return bytes;
}

}  // namespace

DeviceInfo probe_cpu() {
  char name[100];
  return {hwy::platform::GetCpuString(name) ? name : "CPU", available_memory()};
}

int default_cpu_threads() {
  cpu_set_t allowed;
  int64_t threads = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : std::thread::hardware_concurrency();
  const auto respect = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota > 0 && period > 0) threads = std::min(threads, ceil_div(*quota, *period));
  };
  for (const Path& folder : cgroup_folders("cpu")) {
    respect(read_number(folder / "cpu.max"), read_number(folder / "cpu.max", 1));
    respect(read_number(folder / "cpu.cfs_quota_us"), read_number(folder / "cpu.cfs_period_us"));
  }
  return static_cast<int>(std::max<int64_t>(threads, 1));
}

}  // namespace strait
