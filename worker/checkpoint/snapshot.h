#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "proto/manifest.h"
#include "worker/checkpoint/share.h"
#include "worker/formats/host_buffer.h"

namespace ddplaunch {

// One rank's files of a checkpoint, in host memory that serves for every save.
class Snapshot {
 public:
  // Has another thread fault the memory in, which takes many times as long as the copy.
  void reserve(const Share& share);
  void take(const Share& share, int rank);
  // Touches no tensor and no device, so any thread may call it. The files are on disk afterwards.
  std::vector<proto::StoredFile> write(const std::filesystem::path& directory,
                                       const std::function<void()>& on_progress) const;

 private:
  struct Image {
    std::string name;
    std::string head;
    std::string_view data;
  };

  HostBuffer memory_;
  std::vector<Image> images_;
  std::jthread faulting_in_;  // Last, as it uses the memory.
};

}  // namespace ddplaunch
