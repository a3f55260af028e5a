#pragma once

#include <sys/mman.h>

#include <string>

#include "common/error.h"
#include "common/file_descriptor.h"
#include "common/secret.h"

// A node's launcher owns a file in memory, in which its workers keep their snapshots. It starts
// with the key that the job's workers prove to each other. The launcher knows nothing of the rest.
namespace ddplaunch::proto {

inline constexpr std::size_t kSnapshotKeyBytes = 64;

// The file has no name, so the kernel frees it when the launcher and its workers have ended.
inline FileDescriptor create_snapshot_memory(const std::string& secret,
                                             const std::string& job_uid) {
  FileDescriptor memory(memfd_create("snapshots", MFD_CLOEXEC));
  const std::string key = sign(secret, "snapshots " + job_uid);
  if (!memory || pwrite(memory.get(), key.data(), key.size(), 0) != std::ssize(key)) {
    throw Error(kExitLauncherFailed,
                "cannot create the memory for snapshots: {}. Raise the limits that ulimit -a "
                "shows, or give --snapshot-percent 0.",
                errno_text());
  }
  return memory;
}

inline std::string read_snapshot_key(const FileDescriptor& memory) {
  std::string key(kSnapshotKeyBytes, '\0');
  if (pread(memory.get(), key.data(), key.size(), 0) != std::ssize(key)) {
    throw Error("cannot read the launcher's memory for snapshots: {}.", errno_text());
  }
  return key;
}

}  // namespace ddplaunch::proto
