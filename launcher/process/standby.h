#pragma once

#include <map>
#include <optional>
#include <set>

#include "common/file_descriptor.h"
#include "launcher/cluster/job_spec.h"
#include "launcher/process/spawn.h"

namespace ddplaunch {

// Workers that have loaded LibTorch, which is most of a worker's start, and now wait to become the
// ranks of the next attempt. Until then they load no trainer and touch no device.
class Standbys {
 public:
  Standbys(const JobSpec& job, const InheritedState& inherited)
      : job_(job), inherited_(inherited) {}

  // Starts one for each local rank that has none, if the job can use them.
  void start(const proto::Start& attempt);
  // Has the rank's standby go on as if it had been spawned with `what`. Nothing if there is none.
  std::optional<pid_t> take(int local_rank, const Spawn& what);

  std::set<pid_t> pids() const;
  // Call it for each child that has been reaped.
  void forget(pid_t pid);
  // Kills them. The caller reaps them.
  void dismiss();

 private:
  struct Standby {
    pid_t pid = 0;
    FileDescriptor socket;
  };

  const JobSpec& job_;
  InheritedState inherited_;
  std::map<int, Standby> waiting_;  // By local rank.
};

}  // namespace ddplaunch
