#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "common/environment.h"
#include "common/file_descriptor.h"

namespace ddplaunch {

// The key-value store through which the ranks find each other, and take their leave.
class Rendezvous {
 public:
  // Blocks until every rank has arrived. Rank 0 serves the store, on `socket` if that is open.
  Rendezvous(RankInfo info, std::chrono::milliseconds timeout, FileDescriptor socket);

  const RankInfo& info() const { return info_; }
  std::chrono::milliseconds timeout() const { return timeout_; }
  // Where the other ranks can reach this one. Nothing leaves the choice to Gloo and its variable.
  std::optional<std::string> own_address() const;

  // A part of the store whose keys clash with no other's.
  c10::intrusive_ptr<c10d::Store> store_for(const std::string& user) const;

  // Waits, however long it takes, until every rank has finished, and calls `if_kept_waiting` once
  // if that is not soon. Rank 0 gets every rank's `last_words`, and the others get nothing.
  std::vector<std::string> part(const std::string& last_words,
                                const std::function<void()>& if_kept_waiting);

  // Tells the others not to wait for this rank in part().
  void slip_away(const std::string& last_words);

 private:
  std::vector<std::string> keys_of_all_ranks(const std::string& stage) const;
  void await_arrivals();

  RankInfo info_;
  std::chrono::milliseconds timeout_;
  c10::intrusive_ptr<c10d::Store> store_;
};

}  // namespace ddplaunch
