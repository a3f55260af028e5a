#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <set>
#include <string>

#include "worker/checkpoint/keeper.h"
#include "worker/checkpoint/snapshot.h"
#include "worker/comm/group.h"
#include "worker/comm/store_exchange.h"

namespace ddplaunch {

// Writes one checkpoint at a time, on a thread beside training. The ranks' threads meet in the
// store, so a checkpoint is finished even if no rank takes another step.
class Writer {
 public:
  struct Task {
    std::shared_ptr<const Keeper> keeper;  // Rank 0's. It holds the lock until the task is done.
    proto::Manifest manifest;              // But for its files.
    int keep = 1;
    std::set<proto::CheckpointName> damaged;
    std::function<void()> on_disk;  // Called on the writing thread.
  };

  Writer(const Group& group, std::filesystem::path directory, std::string token);

  // Gets the memory for a snapshot of this size ready, unless one has been taken.
  void reserve(const Share& share);
  // Collective. Waits for the last write, and returns when it has taken the snapshot.
  void start(const Share& share, Task task);

  bool is_busy() const { return writing_.valid(); }
  // These two throw what a write has failed with, once.
  void wait();
  void check();
  // For a rank that is about to fail.
  void wait_quietly(std::chrono::milliseconds limit) const;

 private:
  void write(const Task& task, const std::string& draft) const;
  void commit(const Task& task, const std::string& draft,
              const std::vector<std::string>& parts) const;

  const Group& group_;
  std::filesystem::path directory_;
  std::string token_;
  StoreExchange exchange_;
  std::int64_t drafts_ = 0;
  Snapshot snapshot_;
  std::future<void> writing_;  // Last, as its thread uses the rest.
};

}  // namespace ddplaunch
