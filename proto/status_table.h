#pragma once

#include <csignal>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "common/file_descriptor.h"

namespace ddplaunch::proto {

// Makes a worker publish its stack. A process that does not handle this signal ignores it.
inline constexpr int kStackSignal = SIGURG;

// Identifies a process group in the job. Each group that a rank is in has a row in the rank's slot.
// Groups with no common member can have the same row, so the id includes the first member.
using GroupId = int;
inline constexpr int kMaxGroups = 32;
inline constexpr GroupId kWorldGroup = 0;
constexpr GroupId group_id(int row, int first_rank) { return first_rank * kMaxGroups + row; }
constexpr int row_of(GroupId group) { return group % kMaxGroups; }
// The last row counts a rank's sends and receives, which no other rank has to match in number.
inline constexpr int kRowOfMessages = kMaxGroups - 1;
constexpr GroupId group_of_messages(int rank) { return group_id(kRowOfMessages, rank); }

// How far one rank has come, for hang detection. Member names are JSON keys: do not rename.
struct Progress {
  std::uint64_t calls = 0;  // Collectives begun in `group`.
  std::string last_call{};
  bool waiting = false;  // Waiting for other ranks in a collective.
  std::int64_t step = 0;
  std::uint64_t beats = 0;  // Heartbeats: signs of life that `calls` does not show.
  // The first collective whose input the rank's GPU has not computed yet. 0 if there is none.
  std::uint64_t unreached_call = 0;
  GroupId group = kWorldGroup;  // The group of last_call.
  std::map<GroupId, std::uint64_t> reached_in_other_groups{};

  // For each of the rank's groups, how many collectives both the host and its GPU have reached.
  std::map<GroupId, std::uint64_t> calls_reached() const;
};

// How far the training has come, for people to read.
struct TrainingProgress {
  std::int64_t step = 0;
  std::optional<std::int64_t> epoch{};  // From 0.
  std::optional<std::int64_t> epochs{};
  std::optional<double> fraction{};
  std::optional<double> seconds_left{};
  bool is_of_epoch = false;  // The two fields above cover only the epoch: the end is unknown.
  std::optional<double> samples_per_second{};
  std::optional<double> steps_per_second{};
};

// How the launcher wants a rank to stop. A signal follows kSaveAndStop and kAbandon. The
// enumerators' names are sent between nodes: do not rename.
enum class StopOrder : std::uint8_t {
  kNone,
  kSaveAndRegroup,  // A node wants to join. Save first, so that no step is lost.
  kSaveAndStop,
  kAbandon,  // A rank has failed or hangs, so saving is impossible.
};

// A rank's answer to the launcher's requests for a checkpoint.
struct CheckpointStatus {
  static constexpr std::int64_t kDeclined = -1;

  bool possible = false;     // The rank's trainer has opened checkpoints.
  std::uint64_t served = 0;  // How many requests a checkpoint on disk has satisfied.
  std::int64_t step = 0;     // The step of that checkpoint, or kDeclined.
};

// Memory that a launcher shares with its workers, with one slot for each local rank. A worker
// updates its slot with a few stores. The launcher can read it even if the worker is stuck or dead.
class StatusTable {
 public:
  static StatusTable create(int slots);
  static StatusTable open(FileDescriptor memory, int slots);

  const FileDescriptor& memory() const { return *memory_; }

  // Each field has one writer at a time. begin_call() returns the call's number, counted from 1.
  std::uint64_t begin_call(int slot, GroupId group, std::string_view call) const;
  void set_waiting(int slot, bool waiting) const;
  void set_unreached_call(int slot, GroupId group, std::uint64_t number) const;
  void set_step(int slot, std::int64_t step) const;
  void beat(int slot) const;
  void publish_stack(int slot, std::string_view stack) const;
  void publish_training_progress(int slot, const TrainingProgress& progress) const;
  // One line for each metric. Lines that do not fit are dropped.
  void publish_metrics(int slot, std::string_view lines) const;

  // The launcher writes the fields of this group, and a signal handler may read them.
  void set_stop_order(int slot, StopOrder order) const;
  StopOrder stop_order(int slot) const;
  // Returns the number of requests so far.
  std::uint64_t request_save(int slot) const;
  std::uint64_t saves_requested(int slot) const;
  // Whether the launcher is showing this slot's progress and metrics on a terminal.
  void set_displayed(int slot, bool displayed) const;
  bool is_displayed(int slot) const;

  void set_checkpoint_status(int slot, const CheckpointStatus& status) const;
  CheckpointStatus checkpoint_status(int slot) const;

  Progress read(int slot) const;
  GroupId latest_group(int slot) const;
  // Nothing if the rank is not in that group, or has made no call in it.
  std::optional<std::uint64_t> calls_in(int slot, GroupId group) const;
  // Nothing if the rank has not reached that call, or is far past it.
  std::optional<std::string> call_at(int slot, GroupId group, std::uint64_t number) const;
  // Nothing if no value has been published yet, or if one is being written right now.
  std::optional<TrainingProgress> training_progress(int slot) const;
  std::optional<std::string> metrics(int slot) const;
  // Returns the latest stack, and only once.
  std::optional<std::string> take_stack(int slot) const;

 private:
  struct Slot;

  StatusTable(FileDescriptor memory, int slots);
  Slot& at(int slot) const;

  // Copies of a StatusTable share the same memory.
  std::shared_ptr<const FileDescriptor> memory_;
  std::shared_ptr<void> mapping_;
};

}  // namespace ddplaunch::proto
