#include "launcher/daemon/control_server.h"

#include <boost/asio/read_until.hpp>
#include <boost/asio/write.hpp>
#include <utility>

namespace ddplaunch {
namespace {

using Socket = boost::asio::local::stream_protocol::socket;
using boost::system::error_code;

constexpr std::size_t kMaxClients = 64;
constexpr std::chrono::seconds kRequestTimeout(5);
constexpr std::chrono::milliseconds kFinalReplyTimeout(500);

bool is_same_user(Socket& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.native_handle(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

}  // namespace

struct ControlServer::Client {
  explicit Client(Socket accepted)
      : socket(std::move(accepted)), deadline(socket.get_executor(), kRequestTimeout) {}

  Socket socket;
  boost::asio::steady_timer deadline;
  std::string buffer;
  char unasked_for = 0;
  std::optional<proto::Request> request;
  std::uint64_t output_sent = 0;
  bool is_being_written_to = false;
};

ControlServer::ControlServer(boost::asio::io_context& io, FileDescriptor listener,
                             const History& output, Job job)
    : acceptor_(io), timer_(io), output_(output), job_(std::move(job)) {
  if (!listener) return;
  acceptor_.assign({}, listener.release());
  accept();
}

void ControlServer::accept() {
  acceptor_.async_accept([this](const error_code& error, Socket socket) {
    if (closing_) return;
    if (error) {  // Probably out of file descriptors. An immediate retry would spin.
      timer_.expires_after(std::chrono::seconds(1));
      timer_.async_wait([this](const error_code& cancelled) {
        if (!cancelled) accept();
      });
      return;
    }
    if (is_same_user(socket) && clients_.size() < kMaxClients) {
      read_request(*clients_.insert(std::make_shared<Client>(std::move(socket))).first);
    }
    accept();
  });
}

void ControlServer::read_request(const ClientPtr& client) {
  client->deadline.async_wait([this, client](const error_code& cancelled) {
    if (!cancelled && !client->request) drop(client);
  });
  async_read_until(
      client->socket, boost::asio::dynamic_buffer(client->buffer, proto::kMaxRequestBytes), '\n',
      [this, client](const error_code& error, std::size_t size) {
        if (!error) client->request = proto::decode_request(client->buffer.substr(0, size));
        if (client->request) {
          serve(client, *client->request);
        } else {
          answer(client,
                 proto::encode_refusal("that is not one line with a request of version 1."));
        }
      });
}

void ControlServer::serve(const ClientPtr& client, proto::Request request) {
  using proto::Request;
  client->deadline.cancel();
  if (request == Request::kLogs) answer(client, output_.since(0));
  const Answer later = [this, client](std::string text) { answer(client, std::move(text)); };
  if (request == Request::kStatus) job_.status(later);
  if (request == Request::kStacks) job_.stacks(later);
  if (request == Request::kSave) job_.save(later);
  if (request != Request::kFollowLogs && request != Request::kStop && request != Request::kWait) {
    return;
  }

  // These requests take long, so watch for the client closing its socket.
  client->socket.async_read_some(
      boost::asio::buffer(&client->unasked_for, 1),
      [this, client](const error_code& /*error*/, std::size_t /*size*/) { drop(client); });
  if (request == Request::kFollowLogs) send_output(client);
  if (request == Request::kStop) job_.stop();
  if (request != Request::kFollowLogs && closing_) job_.status(later);
}

void ControlServer::answer(const ClientPtr& client, std::string text) {
  if (std::exchange(client->is_being_written_to, true)) return;
  client->buffer = std::move(text);
  async_write(client->socket, boost::asio::buffer(client->buffer),
              [this, client](const error_code& /*error*/, std::size_t /*size*/) { drop(client); });
}

// NOLINTBEGIN(misc-no-recursion): each call comes from the event loop.
void ControlServer::send_output(const ClientPtr& client) {
  if (client->is_being_written_to) return;
  if (client->output_sent == output_.end()) {
    if (closing_) drop(client);
    return;
  }
  const bool has_gap = client->output_sent > 0 && client->output_sent < output_.begin();
  client->buffer = (has_gap ? "\nddplaunch: some lines came too fast to be followed.\n" : "") +
                   output_.since(std::exchange(client->output_sent, output_.end()));
  client->is_being_written_to = true;
  async_write(client->socket, boost::asio::buffer(client->buffer),
              [this, client](const error_code& error, std::size_t /*size*/) {
                client->is_being_written_to = false;
                error ? drop(client) : send_output(client);
              });
}
// NOLINTEND(misc-no-recursion)

void ControlServer::on_new_output() {
  for (const ClientPtr& client : std::set(clients_)) {
    if (client->request == proto::Request::kFollowLogs) send_output(client);
  }
}

void ControlServer::drop(const ClientPtr& client) {
  client->deadline.cancel();
  client->socket.close();
  clients_.erase(client);
  if (clients_.empty() && on_closed_) std::exchange(on_closed_, {})();
}

void ControlServer::close(const proto::JobStatus& last_status, std::function<void()> done) {
  closing_ = true;
  if (clients_.empty()) {
    done();
    return;
  }
  on_closed_ = done;
  timer_.expires_after(kFinalReplyTimeout);
  timer_.async_wait([done = std::move(done)](const error_code& /*never*/) { done(); });
  for (const ClientPtr& client : std::set(clients_)) {
    if (client->request == proto::Request::kStop || client->request == proto::Request::kWait) {
      answer(client, proto::encode_status(last_status));
    }
  }
  on_new_output();
}

}  // namespace ddplaunch
