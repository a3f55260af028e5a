#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "common/files.h"
#include "proto/manifest.h"
#include "worker/checkpoint/rank_files.h"
#include "worker/formats/host_buffer.h"
#include "worker/formats/safetensors.h"

namespace ddplaunch {

// One rank's files of a checkpoint, in host memory that every save reuses.
class HostCopy {
 public:
  // Faults the memory in on another thread, because that takes much longer than the copy does.
  void reserve(const RankFiles& files);
  void take(const RankFiles& files, const ProcessGroup& group);
  // Touches no tensor and no device, so any thread may call it. The files are on disk afterwards.
  std::vector<proto::StoredFile> write(const std::filesystem::path& directory,
                                       const Patience& patience,
                                       const std::function<void()>& on_progress) const;
  // Leaves out plain numbers, as a best loss so far starts at infinity.
  std::int64_t count_non_finite() const;

 private:
  struct Image {
    std::string name;
    std::string head;
    std::string_view data;
    std::vector<safetensors::Field> fields;
  };

  static proto::StoredFile write(const Image& image, const std::filesystem::path& directory,
                                 const std::function<void()>& on_progress);

  HostBuffer memory_;
  std::shared_ptr<void> pinning_;  // With it, the copies are queued and need only one wait.
  std::size_t pinned_bytes_ = 0;
  std::vector<Image> images_;
  std::jthread faulting_in_;  // Last, because it uses the memory.
};

}  // namespace ddplaunch
