#include "worker/comm/store_exchange.h"

namespace ddplaunch {
namespace {

// The others may be writing to a slow disk. It is for the launcher to say when the job hangs.
constexpr std::chrono::hours kExchangeTimeout(24);

}  // namespace

// A connection of its own, since one that waits is of no use to other threads.
StoreExchange::StoreExchange(const Group& group, const std::string& user)
    : rank_(group.rank()),
      size_(group.size()),
      store_(group.await([&] { return group.store_for(user)->clone(); })) {}

std::string StoreExchange::settle(const std::string& topic, const std::string& word,
                                  const Decide& decide) const {
  const std::string key = topic + "/decision";
  const auto words = gather(topic + "/word", word);
  if (rank_ == 0) store_->set(key, decide(words));
  store_->wait({key}, kExchangeTimeout);
  std::string decision = store_->get_to_str(key);
  gather(topic + "/heard", "");  // Rank 0 may be about to exit, and the store with it.
  if (rank_ == 0) store_->deleteKey(key);
  return decision;
}

// Only rank 0 waits, and gets anything.
std::vector<std::string> StoreExchange::gather(const std::string& stage,
                                               const std::string& word) const {
  const auto key_of = [&](int rank) { return fmt::format("{}/{}", stage, rank); };
  store_->set(key_of(rank_), word);
  std::vector<std::string> words;
  for (int rank = 0; rank_ == 0 && rank < size_; ++rank) {
    store_->wait({key_of(rank)}, kExchangeTimeout);
    words.push_back(store_->get_to_str(key_of(rank)));
    store_->deleteKey(key_of(rank));
  }
  return words;
}

}  // namespace ddplaunch
