#pragma once

#include <cstdlib>
#include <string>

// A file of the source tree. The GPU kit carries its own copies, and names their folder.
inline std::string source_file(const std::string& path_in_source_tree) {
  const char* in_kit = std::getenv("GPU_KIT_SOURCE_DIR");
  return std::string(in_kit != nullptr ? in_kit : DDPLAUNCH_SOURCE_DIR) + '/' + path_in_source_tree;
}
