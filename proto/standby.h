#pragma once

#include <map>
#include <optional>
#include <string>

#include "common/environment.h"
#include "common/file_descriptor.h"

// How a launcher makes a rank of a worker that has been waiting.
namespace ddplaunch::proto {

// What the worker would have got if it had been spawned now.
struct StandbyOrder {
  int stdout_fd = -1;
  int stderr_fd = -1;
  Variables variables{};             // Those that it must set.
  std::map<std::string, int> fds{};  // By the variable that names each. Negative if there is none.
};

// Both take a local socket that keeps the bounds of messages. The first never blocks.
bool send_order(const FileDescriptor& socket, const StandbyOrder& order);
// The descriptors in the result are this process's own. Nothing if the launcher has hung up.
std::optional<StandbyOrder> receive_order(const FileDescriptor& socket);

}  // namespace ddplaunch::proto
