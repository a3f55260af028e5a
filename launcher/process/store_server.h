#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <functional>
#include <memory>
#include <string>

#include "common/file_descriptor.h"
#include "launcher/process/spawn.h"

namespace ddplaunch {

// Serves c10d's store for one attempt of a Python script, as torchrun's agent does. The launcher
// links no LibTorch, so a helper process does the work. It starts when the first rank connects.
class StoreServer {
 public:
  // The helper ends when this object is destroyed.
  StoreServer(boost::asio::io_context& io, FileDescriptor socket, Spawn helper,
              const InheritedState& inherited, std::function<void(const std::string&)> on_failure);

 private:
  void start(Spawn helper, InheritedState inherited);

  boost::asio::posix::stream_descriptor socket_;
  FileDescriptor keeps_helper_running_;
  std::shared_ptr<char> alive_ = std::make_shared<char>();  // A handler may be queued already.
};

}  // namespace ddplaunch
