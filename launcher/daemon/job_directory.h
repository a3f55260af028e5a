#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/environment.h"
#include "common/file_descriptor.h"
#include "proto/control.h"

namespace ddplaunch {

// A job's folder, inside a folder that only its user can open. It holds the control socket, and a
// detached job's output and last status. The job's processes lock it for as long as they live.
class JobDirectory {
 public:
  // Both functions throw Error.
  static JobDirectory create(const Variables& environment);
  static std::vector<JobDirectory> list(const Variables& environment);

  std::string id() const { return path_.filename(); }
  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path output_file() const { return path_ / "output.log"; }

  FileDescriptor listen() const;
  // Empty if nothing listens.
  FileDescriptor connect() const;

  bool has_live_job() const;
  void await_end_of_job() const;

  // False if the file cannot be written. errno then says why.
  bool save_status(const proto::JobStatus& status) const;
  std::optional<proto::JobStatus> saved_status() const;

  // Removes the folder. For a detached job, removes only the socket.
  void close(bool detached) const;

 private:
  explicit JobDirectory(std::filesystem::path path);

  std::filesystem::path path_;
  FileDescriptor folder_;
};

}  // namespace ddplaunch
