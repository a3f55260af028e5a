#pragma once

#include <boost/asio/awaitable.hpp>
#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "launcher/cluster/command_line.h"

namespace ddplaunch {

// The calls of etcd's v3 API that a lease needs, through the JSON gateway on its client port. Each
// throws Error if the server fails or does not answer. The next call then goes to the next server.
class EtcdClient {
 public:
  template <class Result>
  using Call = boost::asio::awaitable<Result>;

  struct Entry {
    std::string value;
    std::string lease;
  };

  EtcdClient(std::vector<Endpoint> servers, std::chrono::milliseconds timeout)
      : servers_(std::move(servers)), timeout_(timeout) {}

  Call<std::optional<Entry>> get(std::string key);
  // False if the key exists.
  Call<bool> create(std::string key, Entry entry);
  // False, and nothing is written, unless the key `guard` has the lease `guard_lease`.
  Call<bool> put_while_held(std::string guard, std::string guard_lease, std::string key,
                            Entry entry);

  // Returns the lease's id. etcd removes a lease's keys when the lease ends.
  Call<std::string> grant(std::chrono::seconds time_to_live);
  // False if the lease has ended.
  Call<bool> renew(std::string lease);
  Call<void> revoke(std::string lease);

  // The local address from which the latest call was made.
  const std::string& own_address() const { return own_address_; }

 private:
  Call<std::string> post(std::string path, std::string body);
  Call<std::string> post_to(Endpoint server, std::string path, std::string body);

  std::vector<Endpoint> servers_;
  std::chrono::milliseconds timeout_;
  std::size_t current_ = 0;
  std::string own_address_;
};

}  // namespace ddplaunch
