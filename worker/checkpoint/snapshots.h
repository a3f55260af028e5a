#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <set>

#include "worker/checkpoint/rank_files.h"
#include "worker/checkpoint/store.h"
#include "worker/snapshot/budget.h"
#include "worker/snapshot/peers.h"

namespace ddplaunch {

// Snapshots are checkpoints in the launchers' memory, from which a restart resumes. A job never
// fails because of them: after any trouble it warns, frees their memory and goes on without them.
class Snapshots {
 public:
  using Clock = SnapshotBudget::Clock;

  // They are off if the launcher has given no memory, which then holds for all ranks.
  Snapshots(World& world, FileDescriptor file, int percent);

  // Collective. Only the first call for a directory finds one: a later restore() means the disk.
  std::optional<FoundCheckpoint> find(const std::filesystem::path& directory);

  // Whether the budget allows a snapshot now, on this rank.
  bool is_due();
  bool is_due_at_every_step() const { return peers_ && budget_.allows_every_step(); }
  // Collective. It takes one only if `can` holds on all ranks. `collect` is collective too, and may
  // throw an Error if it does that on all ranks.
  void take(bool can, const std::filesystem::path& directory, std::int64_t step,
            Clock::duration since_save, const std::function<RankFiles(const RankInfo&)>& collect);

 private:
  StoredTensors open(const std::vector<HeldPart>& parts) const;
  void finish_copying();
  void write(const RankFiles& files, const SnapshotFacts& facts);
  void give_up(const Error& error);

  World& world_;
  const ProcessGroup& group_;
  FileDescriptor file_;
  NodeMemory memory_;
  int percent_;
  SnapshotBudget budget_;
  std::unique_ptr<SnapshotPeers> peers_;  // From the first restore(), until snapshots are given up.
  std::set<std::filesystem::path> restored_;
  SnapshotFacts latest_;
  std::optional<std::string> trouble_;  // This rank's. The others learn of it at the next snapshot.
  Clock::time_point next_look_at_memory_;
};

}  // namespace ddplaunch
