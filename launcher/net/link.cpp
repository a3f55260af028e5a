#include "launcher/net/link.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <boost/asio/read_until.hpp>
#include <boost/asio/write.hpp>
#include <utility>

#include "common/units.h"
#include "launcher/net/tasks.h"

namespace ddplaunch {
namespace {

using boost::asio::awaitable;

constexpr std::size_t kMaxHandshakeBytes = std::size_t{16} << 10U;
constexpr std::size_t kMaxLinkMessageBytes = std::size_t{64} << 20U;
constexpr std::chrono::seconds kHandshakeTimeout(5);
// A link counts heartbeats, not time, so that no node is lost while a scheduler suspends the job.
constexpr int kHeartbeatsPerTimeout = 15;

}  // namespace

Link::Link(boost::asio::ip::tcp::socket socket) : socket_(std::move(socket)) {
  fcntl(socket_.native_handle(), F_SETFD, FD_CLOEXEC);
  boost::system::error_code shown_on_reading;
  std::ignore = socket_.set_option(boost::asio::ip::tcp::no_delay(true), shown_on_reading);
  peer_ = socket_.remote_endpoint(shown_on_reading);
}

void Link::send(const proto::ClusterMessage& message) {
  if (!socket_.is_open()) return;
  unsent_ += encode_for_cluster(message);
  if (!std::exchange(is_writing_, true)) {
    start_task(socket_.get_executor(), write_all(shared_from_this()));
  }
}

awaitable<void> Link::write_all(std::shared_ptr<Link> self) {
  // Write errors are ignored. The reader sees the failure, after the peer's earlier messages.
  while (!self->unsent_.empty()) {
    const std::string bytes = std::exchange(self->unsent_, {});
    co_await async_write(self->socket_, boost::asio::buffer(bytes), kWithError);
  }
  self->is_writing_ = false;
}

awaitable<Link::Received> Link::receive(std::size_t max_bytes) {
  const auto [error, size] = co_await async_read_until(
      socket_, boost::asio::dynamic_buffer(received_, max_bytes), '\n', kWithError);
  if (error == boost::asio::error::not_found) co_return ReadFailure::kGarbage;
  if (error == boost::asio::error::operation_aborted) co_return ReadFailure::kTimeout;
  if (error) co_return ReadFailure::kClosed;
  auto message = proto::decode_from_cluster(std::string_view(received_).substr(0, size));
  received_.erase(0, size);
  co_return message ? Received(std::move(*message)) : ReadFailure::kGarbage;
}

awaitable<Link::Received> Link::receive_handshake() {
  boost::asio::steady_timer deadline(socket_.get_executor(), kHandshakeTimeout);
  deadline.async_wait([self = shared_from_this()](const boost::system::error_code& cancelled) {
    if (!cancelled) self->close();
  });
  co_return co_await receive(kMaxHandshakeBytes);
}

void Link::run(std::chrono::milliseconds heartbeat_timeout, Listeners listeners) {
  listeners_ = std::move(listeners);
  start_task(socket_.get_executor(), read_all(shared_from_this()));
  start_task(socket_.get_executor(), send_heartbeats(shared_from_this(), heartbeat_timeout));
}

awaitable<void> Link::read_all(std::shared_ptr<Link> self) {
  while (self->listeners_.on_lost) {
    const Received next = co_await self->receive(kMaxLinkMessageBytes);
    self->missed_heartbeats_ = 0;
    if (const auto* failure = std::get_if<ReadFailure>(&next)) {
      self->lose(*failure == ReadFailure::kGarbage
                     ? "its launcher has sent nonsense."
                     : "its launcher has ended, or its host is down.");
    } else if (self->listeners_.on_lost && as<proto::Heartbeat>(next) == nullptr) {
      self->listeners_.on_message(std::get<proto::ClusterMessage>(next));
    }
  }
}

awaitable<void> Link::send_heartbeats(std::shared_ptr<Link> self,
                                      std::chrono::milliseconds timeout) {
  while (self->listeners_.on_lost) {
    co_await pause_for(std::max(timeout / kHeartbeatsPerTimeout, std::chrono::milliseconds(1)));
    self->send(proto::Heartbeat{});
    if (++self->missed_heartbeats_ < kHeartbeatsPerTimeout) continue;
    self->lose(
        fmt::format("it has been silent for {}. Check the network, or raise --heartbeat-timeout.",
                    format_duration(timeout)));
  }
}

void Link::lose(const std::string& how) {
  const auto on_lost = listeners_.on_lost;
  close();
  if (on_lost) on_lost(how);
}

void Link::close() {
  listeners_.on_lost = {};
  boost::system::error_code closed_anyway;
  std::ignore = socket_.close(closed_anyway);
}

}  // namespace ddplaunch
