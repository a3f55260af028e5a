#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/steady_timer.hpp>
#include <functional>
#include <memory>
#include <set>
#include <string>

#include "common/file_descriptor.h"
#include "launcher/output/lines.h"
#include "proto/control.h"

namespace ddplaunch {

// Serves a job's control socket. A slow, silent or faulty client does not affect the job.
class ControlServer {
 public:
  using Answer = std::function<void(std::string text)>;

  // Callbacks into the job. The job may keep an Answer and call it later.
  struct Job {
    std::function<void(Answer)> status;
    std::function<void(Answer)> stacks;
    std::function<void(Answer)> save;
    std::function<void()> stop;
  };

  // With an empty `listener`, there are never any clients.
  ControlServer(boost::asio::io_context& io, FileDescriptor listener, const History& output,
                Job job);

  void on_new_output();
  // Answers clients that wait for the job's end. Calls `done` after that, or after a short timeout.
  void close(const proto::JobStatus& last_status, std::function<void()> done);

 private:
  struct Client;
  using ClientPtr = std::shared_ptr<Client>;

  void accept();
  void read_request(const ClientPtr& client);
  void serve(const ClientPtr& client, proto::Request request);
  void answer(const ClientPtr& client, std::string text);
  void send_output(const ClientPtr& client);
  void drop(const ClientPtr& client);

  boost::asio::local::stream_protocol::acceptor acceptor_;
  boost::asio::steady_timer timer_;
  const History& output_;
  Job job_;
  std::set<ClientPtr> clients_;
  bool closing_ = false;
  std::function<void()> on_closed_;
};

}  // namespace ddplaunch
