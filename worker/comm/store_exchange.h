#pragma once

#include <functional>
#include <string>
#include <vector>

#include "worker/comm/group.h"

namespace ddplaunch {

// A way for threads that are not the trainer's to agree, since the group is the trainer's alone.
class StoreExchange {
 public:
  using Decide = std::function<std::string(const std::vector<std::string>& words_of_ranks)>;

  // `user` is the same on every rank, and no other exchange's.
  StoreExchange(const Group& group, const std::string& user);

  // Collective, once for each `topic`. Rank 0 hears every rank, and all get what it decides.
  std::string settle(const std::string& topic, const std::string& word, const Decide& decide) const;

 private:
  std::vector<std::string> gather(const std::string& stage, const std::string& word) const;

  int rank_;
  int size_;
  c10::intrusive_ptr<c10d::Store> store_;
};

}  // namespace ddplaunch
