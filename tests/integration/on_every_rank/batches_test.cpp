// Short last batches, and datasets that change or draw random numbers.

#include <map>

#include "tests/integration/on_every_rank/mode_twins.h"
#include "tests/integration/on_every_rank/shared_dir.h"
#include "tests/support/error_from.h"

namespace {

using torch::Tensor;

// Makes whole batches from the numbers of their samples.
template <class Batch>
struct Collating : torch::data::datasets::BatchDataset<Collating<Batch>, Batch> {
  Collating(const std::size_t& its_size, std::function<Batch(Tensor)> its_make)
      : samples(&its_size), make(std::move(its_make)) {}
  Batch get_batch(c10::ArrayRef<std::size_t> chosen) override {
    return make(
        torch::tensor(std::vector<std::int64_t>(chosen.begin(), chosen.end()), torch::kLong));
  }
  std::optional<std::size_t> size() const override { return *samples; }

  const std::size_t* samples;
  std::function<Batch(Tensor)> make;
};

class Batches : public testing::TestWithParam<Mode> {
 protected:
  // Accumulates an epoch with dummy batches, which must give the gradient of one process.
  static void expect_one_process(ModeTwins& twins, std::int64_t samples) {
    const Tensor all = twins.batch(samples);
    auto loader = ctx().loader(all, all, {.global_batch_size = 8, .dummy_batches = true});
    std::int64_t step = 0;
    for (auto& batch : loader) {
      EXPECT_GT(batch.data.size(0), 0);
      ctx().backward(mean_loss(twins.net->forward(batch.data)),
                     {.weight = loader.slice_size(), .sync = ++step == loader.size()});
    }
    for (const Tensor& batch : all.split(8)) {
      (mean_loss(twins.alone->forward(batch)) * batch.size(0) / samples).backward();
    }
    twins.expect_same_gradients(1e-8);
    twins.zero_grad();
  }
};
INSTANTIATE_TEST_SUITE_P(, Batches, every_mode(), name_of_mode);

// LibTorch's attention and its packing both refuse an empty batch.
struct StockLayersImpl : Layers {
  torch::nn::TransformerEncoderLayer encoder = add(torch::nn::TransformerEncoderLayer(
      torch::nn::TransformerEncoderLayerOptions(4, 2).dim_feedforward(6).dropout(0)));
  torch::nn::RNN rnn = add(torch::nn::RNN(4, 3));

  Tensor forward(const Tensor& x) {
    const auto packed = torch::nn::utils::rnn::pack_padded_sequence(
        encoder(x.view({-1, 3, 4}).transpose(0, 1)), torch::full({x.size(0)}, 2));
    return std::get<1>(rnn->forward_with_packed_input(packed))[0];
  }
};
TORCH_MODULE(StockLayers);

TEST_P(Batches, DummiesKeepEmptySlicesFromStockLayers) {
  ModeTwins twins(GetParam(), [](Mode mode) {
    torch::nn::Sequential net;
    add_block(net, mode, torch::nn::Linear(5, 12));
    net->push_back(StockLayers());
    return net;
  });
  expect_one_process(twins, 9);
}

TEST_P(Batches, DummiesDoNotCountInSyncBatchNorm) {
  ModeTwins twins(GetParam(), [is_first = true](Mode mode) mutable {
    torch::nn::Sequential net(torch::nn::Linear(5, 7));
    std::exchange(is_first, false) ? net->push_back(ddplaunch::SyncBatchNorm(ctx(), 7))
                                   : net->push_back(torch::nn::BatchNorm1d(7));
    add_block(net, mode, Residual());
    return net;
  });
  expect_one_process(twins, 11);
  EXPECT_TRUE(near(twins.net->buffers()[1], twins.alone->buffers()[1], 1e-8));
}

TEST_P(Batches, PlainBatchNormGetsAShortBatchWhole) {
  ModeTwins twins(GetParam(), [](Mode mode) {
    torch::nn::Sequential net(torch::nn::Linear(5, 7), torch::nn::BatchNorm1d(7));
    add_block(net, mode, Residual());
    return net;
  });
  expect_one_process(twins, 3);
}

TEST(BatchesAlone, ADummyThatTheTrainerHasNotNoticedIsAnError) {
  auto loader = ctx().loader(torch::ones({1, 2}), torch::ones({1}),
                             {.global_batch_size = 8, .dummy_batches = true});
  const std::string error = error_from([&] {
    for (auto& batch : loader) EXPECT_EQ(batch.data.size(0), 1);
  });
  EXPECT_THAT(error, testing::HasSubstr(ctx().is_main() ? "nothing was thrown" : "slice_size()"));
}

struct OwnType {
  Tensor ids;
  OwnType to(torch::Device device) const { return {ids.to(device)}; }
};

template <class Batch, class Count>
std::int64_t samples_in_an_epoch(std::function<Batch(Tensor)> make, Count count) {
  const std::size_t samples = 5;
  std::int64_t seen = 0;
  auto loader = ctx().loader(Collating<Batch>(samples, std::move(make)), {.global_batch_size = 4});
  for (auto& batch : loader) seen += count(batch);
  return ctx().sum(seen);
}

TEST(BatchesAlone, AnEmptySliceHasNoSampleInAnyPart) {
  EXPECT_EQ(samples_in_an_epoch<Tensor>(
                [](const Tensor& ids) { return ids.expand({7, -1}); },
                [](const Tensor& batch) { return batch.size(1) + batch.size(0) - 7; }),
            5);
  using WithOwnType = std::pair<OwnType, Tensor>;
  EXPECT_EQ(
      samples_in_an_epoch<WithOwnType>([](const Tensor& ids) { return WithOwnType({ids}, ids); },
                                       [](const auto& batch) { return batch.first.ids.size(0); }),
      5);
  using Parts = std::tuple<std::vector<Tensor>, std::int64_t, std::map<int, Tensor>>;
  const auto make = [](const Tensor& ids) {
    return Parts(ids.split(1), ids.size(0), {{0, torch::tensor(ids.size(0))}});
  };
  const auto count = [](const Parts& batch) {
    const auto& [list, number, map] = batch;
    return std::ssize(list) + number + map.at(0).item<std::int64_t>();
  };
  EXPECT_EQ(samples_in_an_epoch<Parts>(make, count), 3 * 5);
}

// Each epoch has four more samples, which are augmented on the loader's threads.
std::vector<Tensor> augmented_batches(const std::filesystem::path& directory, int workers,
                                      bool resumes) {
  std::size_t samples = 12;
  const auto augment = [](const Tensor& ids) {
    return torch::dropout(ids + torch::randn(ids.sizes()), 0.2, true) +
           torch::randperm(ids.size(0));
  };
  auto loader = ctx().loader(Collating<Tensor>(samples, augment),
                             {.global_batch_size = 4, .workers = workers});
  auto checkpoints = ctx().checkpoints(directory, {.read_only = resumes});
  checkpoints.track("loader", loader).restore();
  std::vector<Tensor> batches;
  for (const auto epoch : loader.epochs(3)) {
    samples = 12 + 4 * epoch;
    EXPECT_EQ(loader.size(), 3 + epoch);
    for (auto& batch : loader) {
      batches.push_back(batch + torch::rand({}).item<double>());
      ctx().step();
      if (!resumes && batches.size() == 5) checkpoints.save();
    }
  }
  checkpoints.wait();
  return batches;
}

TEST(BatchesAlone, AGrowingAugmentedDatasetResumesToTheSameBits) {
  const SharedDir dir;
  // Each run must make its loader at one step, as a trainer does when it starts.
  auto start = ctx().checkpoints(dir.path() / "start");
  ctx().step();
  start.save();
  const auto from_the_start = [&](const char* name, int workers, bool resumes) {
    ctx().step();
    start.restore();
    return augmented_batches(dir.path() / name, workers, resumes);
  };
  const std::vector<Tensor> unbroken = from_the_start("a", 2, false);
  EXPECT_EQ(unbroken.size(), 3U + 4 + 5);
  EXPECT_FALSE(unbroken[0].equal(unbroken[3]));
  EXPECT_TRUE(near(torch::cat(from_the_start("a", 2, true)),
                   torch::cat(c10::ArrayRef(unbroken).slice(5)), 0));
  EXPECT_TRUE(near(torch::cat(from_the_start("b", 3, false)), torch::cat(unbroken), 0));
}

TEST(BatchesAlone, TwoLoadersDrawDifferentlyAndABrokenLoopReadsNoMore) {
  const std::size_t samples = 99;
  std::atomic<int> reading = 0;
  const Collating<Tensor> noise(samples, [&](const Tensor& ids) {
    ++reading;
    Tensor batch = torch::rand({ids.size(0), 10'000});
    --reading;
    return batch;
  });
  auto one = ctx().loader(noise, {.global_batch_size = 4, .workers = 2});
  auto other = ctx().loader(noise, {.global_batch_size = 4, .workers = 2});
  EXPECT_FALSE(one.begin()->equal(*other.begin()));
  EXPECT_EQ(reading, 0);
}

}  // namespace
