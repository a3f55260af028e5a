#include "worker/comm/fresh_prefix.h"

#include <fmt/ranges.h>

#include <numeric>
#include <thread>

#include "common/error.h"
#include "common/random.h"

namespace ddplaunch {

// Each rank posts a random word, and rank 0 answers to it. Rank 0 cannot tell a dead rank's word
// from a live one's, so it goes on answering until every rank has used the prefix.
std::string agree_on_fresh_prefix(c10d::Store& store, const RankInfo& info,
                                  std::chrono::milliseconds timeout) {
  std::string word = random_id();
  if (info.rank != 0) {
    store.set(fmt::format("word/{}", info.rank), word);
    std::string prefix = store.get_to_str("answer/" + word);
    store.set(fmt::format("{}/heard/{}", prefix, info.rank), "");
    return prefix;
  }

  const auto deadline = std::chrono::steady_clock::now() + timeout;
  std::vector<int> unheard(static_cast<std::size_t>(info.world_size - 1));
  std::iota(unheard.begin(), unheard.end(), 1);
  while (true) {
    std::erase_if(unheard, [&](int rank) {
      if (store.check({fmt::format("{}/heard/{}", word, rank)})) return true;
      const std::string key = fmt::format("word/{}", rank);
      if (store.check({key})) store.set("answer/" + store.get_to_str(key), word);
      return false;
    });
    if (unheard.empty()) return word;
    if (std::chrono::steady_clock::now() > deadline) {
      throw PeerError("rank {} never joined. Check that all {} ranks were started.",
                      fmt::join(unheard, ", "), info.world_size);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace ddplaunch
