#include "worker/checkpoint/save_plan.h"

#include <gmock/gmock.h>

#include <random>

#include "worker/checkpoint/retention.h"

namespace ddplaunch {
namespace {

using testing::ElementsAre;

TEST(SavePlan, EachKindGoesToItsFile) {
  using enum SaveItem::Kind;
  using enum SaveTo;
  const std::vector<SaveItem> items{
      {kShard, 8}, {kShard, 8, /*is_needed=*/false}, {kLocalBuffer, 4}, {kOther, 4}};
  EXPECT_THAT(plan_save(items, 0, 2), ElementsAre(kSharedFile, kNowhere, kSharedFile, kSharedFile));
  EXPECT_THAT(plan_save(items, 1, 2), ElementsAre(kSharedFile, kNowhere, kRankFile, kNowhere));
}

TEST(SavePlan, EachTensorOrShardIsWrittenOnceAndItsCopiesWriteAboutAsMuch) {
  constexpr std::size_t kLargest = 1000;
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const int ranks = 1 + static_cast<int>(random() % 9);
    std::vector<SaveItem> items(random() % 40);
    const auto kind = trial % 2 == 0 ? SaveItem::Kind::kReplicated : SaveItem::Kind::kShard;
    for (SaveItem& item : items) {
      item = {.kind = kind, .bytes = random() % kLargest, .copies = ranks};
    }
    std::vector<int> writers(items.size());
    std::vector<std::size_t> loads;
    for (int rank = 0; rank < ranks; ++rank) {
      for (SaveItem& item : items) item.copy = rank;
      const std::vector<SaveTo> plan = plan_save(items, rank, ranks);
      loads.push_back(0);
      for (std::size_t index = 0; index < items.size(); ++index) {
        if (plan[index] == SaveTo::kNowhere) continue;
        ++writers[index];
        loads.back() += items[index].bytes;
      }
    }
    ASSERT_THAT(writers, testing::Each(1));
    ASSERT_LT(std::ranges::max(loads) - std::ranges::min(loads), kLargest);
  }
}

TEST(Retention, KeepsTheNewestAndTheLastFiniteOne) {
  using testing::ElementsAre;
  EXPECT_THAT(checkpoints_to_remove({0, 0, 0, 0}, 2), ElementsAre(2, 3));
  EXPECT_THAT(checkpoints_to_remove({9, 9, 5, 2, 2}, 1), ElementsAre(1, 2, 4));
  EXPECT_THAT(checkpoints_to_remove({0, 7, 0}, 1), ElementsAre(1, 2));
}

}  // namespace
}  // namespace ddplaunch
