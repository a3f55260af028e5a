#pragma once

#include <boost/asio/awaitable.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "proto/cluster.h"

namespace ddplaunch {

// A connection between two launchers.
class Link : public std::enable_shared_from_this<Link> {
 public:
  struct Listeners {
    std::function<void(const proto::ClusterMessage&)> on_message;
    std::function<void(const std::string& how)> on_lost;  // Once, and not after close().
  };

  // Why no message was received.
  enum class ReadFailure : std::uint8_t { kClosed, kTimeout, kGarbage };
  using Received = std::variant<ReadFailure, proto::ClusterMessage>;

  explicit Link(boost::asio::ip::tcp::socket socket);

  // Never blocks.
  void send(const proto::ClusterMessage& message);
  // Receives a handshake message. The peer is not trusted yet, so size and time are limited.
  boost::asio::awaitable<Received> receive_handshake();
  // After the handshake. Sends heartbeats, and reports the peer lost after that long a silence.
  void run(std::chrono::milliseconds heartbeat_timeout, Listeners listeners);
  void close();
  bool is_open() const { return socket_.is_open(); }

  std::string peer_address() const { return peer_.address().to_string(); }
  std::uint16_t peer_port() const { return peer_.port(); }

 private:
  boost::asio::awaitable<Received> receive(std::size_t max_bytes);
  static boost::asio::awaitable<void> read_all(std::shared_ptr<Link> self);
  static boost::asio::awaitable<void> send_heartbeats(std::shared_ptr<Link> self,
                                                      std::chrono::milliseconds timeout);
  static boost::asio::awaitable<void> write_all(std::shared_ptr<Link> self);
  void lose(const std::string& how);

  boost::asio::ip::tcp::socket socket_;
  boost::asio::ip::tcp::endpoint peer_;
  std::string received_;
  std::string unsent_;
  bool is_writing_ = false;
  int missed_heartbeats_ = 0;
  Listeners listeners_;
};

using LinkPtr = std::shared_ptr<Link>;

// Null if `received` is a message of another type, or a failure.
template <class Message>
const Message* as(const Link::Received& received) {
  return std::get_if<Message>(std::get_if<proto::ClusterMessage>(&received));
}

}  // namespace ddplaunch
