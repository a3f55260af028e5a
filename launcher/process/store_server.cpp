#include "launcher/process/store_server.h"

#include <fcntl.h>

#include <array>
#include <system_error>
#include <utility>

namespace ddplaunch {

StoreServer::StoreServer(boost::asio::io_context& io, FileDescriptor socket, Spawn helper,
                         const InheritedState& inherited,
                         std::function<void(const std::string&)> on_failure)
    : socket_(io, socket.release()) {
  socket_.async_wait(boost::asio::posix::stream_descriptor::wait_read,
                     [this, helper = std::move(helper), inherited, alive = std::weak_ptr(alive_),
                      on_failure = std::move(on_failure)](const boost::system::error_code& closed) {
                       if (closed || alive.expired()) return;
                       try {
                         start(helper, inherited);
                       } catch (const std::system_error& error) {
                         on_failure(error.code().message());
                       }
                     });
}

void StoreServer::start(Spawn helper, InheritedState inherited) {
  const FileDescriptor socket(socket_.release());
  const FileDescriptor nowhere(open("/dev/null", O_WRONLY | O_CLOEXEC));
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::system_error(errno, std::generic_category());
  const FileDescriptor helpers_end(ends[0]);
  keeps_helper_running_ = FileDescriptor(ends[1]);

  helper.stdout_fd = helper.stderr_fd = nowhere.get();
  helper.inherited_fds = {socket.get(), helpers_end.get()};
  helper.variables[kStoreFdVariable] = std::to_string(socket.get());
  helper.variables[kReportFdVariable] = std::to_string(helpers_end.get());
  // A scheduler signals every process, and the ranks may need the store in order to save.
  sigfillset(&inherited.blocked_signals);
  getrlimit(RLIMIT_NOFILE, &inherited.open_files);  // It has a connection from every rank.
  spawn(helper, inherited);
}

}  // namespace ddplaunch
