#include <ATen/ATen.h>
#include <gmock/gmock.h>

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

}  // namespace
}  // namespace ddplaunch
