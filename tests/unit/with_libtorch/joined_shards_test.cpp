#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <random>

#include "tests/support/error_from.h"
#include "worker/formats/shards.h"

namespace ddplaunch {
namespace {

StoredTensor counting_from(std::int64_t first, std::int64_t count) {
  return {.dtype = at::kFloat, .shape = {count}, .fill = [=](const at::Tensor& host) {
            host.copy_(at::arange(first, first + count));
          }};
}

TEST(JoinedShards, MakeUpTheWholeAndAnyPartOfIt) {
  StoredTensors tensors;
  for (const std::int64_t first : {0, 4, 8, 12}) {  // As text, 12 sorts before 4.
    tensors[key_of_shard("net/a/b", {5, 3}, first)] = counting_from(first, first < 12 ? 4 : 3);
  }
  join_shards(tensors);
  ASSERT_EQ(tensors.size(), 1);
  const StoredTensor& whole = tensors.at("net/a/b");
  EXPECT_TRUE(whole.read().equal(at::arange(15, at::kFloat).view({5, 3})));
  EXPECT_TRUE(whole.part(3, 7).read().equal(at::arange(3, 10, at::kFloat)));
}

TEST(JoinedShards, ThatDoNotFitAreRefused) {
  for (const char* second :
       {"2x3/4/w", "2x3/2/w", "2x3/00/w", "3x2/3/w", "2x3/3/v", "2x3//w", "2x3/-3/w", "2x3/3x1/w",
        "2y3/3/w", "", "2x99999999999999999999/3/w"}) {
    StoredTensors tensors{{"ddplaunch/piece/2x3/0/w", counting_from(0, 3)},
                          {std::string("ddplaunch/piece/") + second, counting_from(3, 3)}};
    EXPECT_THAT(error_from([&] { join_shards(tensors); }), testing::HasSubstr("shard")) << second;
  }
  StoredTensors twice{{"ddplaunch/piece/3/0/w", counting_from(0, 3)}, {"w", counting_from(0, 3)}};
  EXPECT_THAT(error_from([&] { join_shards(twice); }), testing::HasSubstr("do not make up"));
}

StoredTensor stored_copy_of(const at::Tensor& values) {
  return StoredTensor::from_ranges(values.scalar_type(), values.sizes().vec(),
                                   [=](std::int64_t first, const at::Tensor& flat) {
                                     flat.copy_(values.flatten().narrow(0, first, flat.numel()));
                                   });
}

TEST(JoinedPartitions, GiveAnyRangeOfAnyOtherPartition) {
  std::mt19937 random(1);
  const auto up_to = [&](std::int64_t most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 200; ++trial) {
    const int unit = up_to(3);
    const int fused = up_to(3);
    const std::vector<std::int64_t> shape{1L * unit * fused * (3 + up_to(4)),
                                          1L * unit * fused * (3 + up_to(4))};
    const at::Tensor full = at::arange(shape[0] * shape[1]).view(shape);
    StoredTensors tensors;
    for (int rank = 0, ranks = up_to(4), dim = up_to(2) - 1; rank < ranks; ++rank) {
      const Partition own = Partition::of_rank(shape, dim, rank, ranks, unit, fused);
      tensors[key_of_partition("a/b", own)] = stored_copy_of(own.take_from(full));
    }
    join_shards(tensors);
    ASSERT_TRUE(tensors.at("a/b").read().equal(full));
    const int ranks = up_to(4);
    const Partition wanted = Partition::of_rank(shape, up_to(2) - 1, up_to(ranks) - 1, ranks, unit);
    const at::Tensor expected = wanted.take_from(full).flatten();
    const std::int64_t first = up_to(expected.numel()) - 1;
    const std::int64_t count = up_to(expected.numel() - first);
    for (const StoredTensor& source : {tensors.at("a/b"), stored_copy_of(full)}) {
      ASSERT_TRUE(partition_of(source, wanted)
                      .part(first, count)
                      .read()
                      .equal(expected.narrow(0, first, count)));
    }
  }
}

TEST(JoinedPartitions, OfATensorThatIsLargerThanOneReadAreRight) {
  const at::Tensor full = at::arange(1100 * 4100, at::kInt).view({1100, 4100});
  for (const int dim : {0, 1}) {
    const Partition wanted = Partition::of_rank(full.sizes().vec(), dim, 1, 2);
    EXPECT_TRUE(partition_of(stored_copy_of(full), wanted).read().equal(wanted.take_from(full)));
  }
}

TEST(JoinedPartitions, ThatDoNotFitAreRefused) {
  for (const char* second :
       {"6/0/4x3/w", "6/0/2x3/w", "6/1/3x3/w", "7/0/3x3/w", "6/0/3x3/v", "", "6/0/3/w", "6/0//w",
        "6//3x3/w", "6/0/3x9223372036854775807/w", "6/0/5x1x3x2/w", "6/0/00x3/w"}) {
    StoredTensors tensors{{"ddplaunch/partition/6/0/0x3/w", counting_from(0, 3)},
                          {std::string("ddplaunch/partition/") + second, counting_from(3, 3)}};
    EXPECT_THAT(error_from([&] { join_shards(tensors); }), testing::HasSubstr("partition"))
        << second;
  }
}

}  // namespace
}  // namespace ddplaunch
