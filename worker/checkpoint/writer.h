#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <set>
#include <string>

#include "worker/checkpoint/directory_lock.h"
#include "worker/checkpoint/host_copy.h"
#include "worker/comm/process_group.h"

namespace ddplaunch {

// Writes one checkpoint at a time, on a background thread. The ranks' threads agree through the
// key-value store, so a checkpoint is finished even if no rank takes another step.
class Writer {
 public:
  struct Task {
    std::shared_ptr<const DirectoryLock> lock;  // Only rank 0 has one.
    proto::Manifest manifest;                   // Without its list of files.
    int keep = 1;
    std::set<proto::CheckpointName> damaged;
    std::function<void()> on_disk;  // Called on the writing thread.
  };

  Writer(const ProcessGroup& group, const StatusReporter& status, std::filesystem::path directory,
         std::string token, Patience patience);

  // Prepares the memory for a copy of these files, unless a save has been made already.
  void reserve(const RankFiles& files);
  // Collective. Waits for the last write, and returns when it has copied the tensors.
  void start(const RankFiles& files, Task task);

  bool is_busy() const { return writing_.valid(); }
  // If a write has failed, the next call of either one throws its error. check() never blocks.
  void wait();
  void check();
  // Throws nothing. It is for a rank that is about to fail.
  void wait_quietly(std::chrono::milliseconds limit) const;

 private:
  struct Start;
  struct Result;
  using Decide = std::function<std::string(const std::vector<std::string>& messages)>;

  void write(const Task& task, const std::string& topic) const;
  void commit(const Task& task, const Start& start, const Result& all) const;
  // Collective, once for each `topic`. Rank 0 decides from all ranks' messages, and tells all.
  std::string agree(const std::string& topic, const std::string& message,
                    const Decide& decide) const;
  std::vector<std::string> gather(const std::string& topic, const std::string& message) const;

  const ProcessGroup& group_;
  const StatusReporter& status_;
  std::filesystem::path directory_;
  std::string token_;
  Patience patience_;
  c10::intrusive_ptr<c10d::Store> store_;  // A separate connection, as a waiting one is blocked.
  std::int64_t saves_started_ = 0;
  HostCopy host_copy_;
  std::future<void> writing_;  // Last, because its thread uses the other members.
};

}  // namespace ddplaunch
