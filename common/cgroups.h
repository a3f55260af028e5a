#pragma once

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

namespace ddplaunch {

// The directories of this process's cgroups (version 1 or 2) and of their ancestors, any of which
// may limit it. `controller` is as in "cpu". `root` is where /proc and /sys are.
inline std::vector<std::filesystem::path> own_cgroups(const std::filesystem::path& root,
                                                      const std::string& controller) {
  std::vector<std::filesystem::path> found;
  std::ifstream memberships(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(memberships, id, ':') && std::getline(memberships, controllers, ':') &&
         std::getline(memberships, path)) {
    const bool is_version_2 = controllers.empty();
    if (!is_version_2 &&
        ("," + controllers + ",").find("," + controller + ",") == std::string::npos) {
      continue;
    }
    // In a container the path may not exist, and the limit is then on the mount's own root.
    const auto mount = root / "sys/fs/cgroup" / (is_version_2 ? "" : controller);
    for (auto group = std::filesystem::path(path).relative_path();; group = group.parent_path()) {
      found.push_back(mount / group);
      if (group.empty()) break;
    }
  }
  return found;
}

}  // namespace ddplaunch
