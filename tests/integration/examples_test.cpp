#include <gmock/gmock.h>
#include <zlib.h>

#include <random>

#include "tests/support/job.h"
#include "tests/support/scratch_dir.h"

namespace {

using testing::HasSubstr;

double figure_after(const std::string& output, std::size_t position, const std::string& label) {
  if (position == std::string::npos) throw std::runtime_error("no " + label + " in:\n" + output);
  return std::stod(output.substr(position + label.size()));
}
double first(const std::string& label, const std::string& output) {
  return figure_after(output, output.find(label), label);
}
double last(const std::string& label, const std::string& output) {
  return figure_after(output, output.rfind(label), label);
}

TEST(Minimal, LearnsTheSameAtAnyWorldSize) {
  const auto run = [](const char* ranks) {
    return launch({"--nproc", ranks, "--log-every", "32", built("examples/minimal.so")});
  };
  const auto alone = run("1");
  EXPECT_EQ(alone.code, 0);
  EXPECT_LT(last("loss", alone.output), first("loss", alone.output) / 4);
  EXPECT_NEAR(last("loss", run("4").output), last("loss", alone.output), 1e-3);
}

TEST(Gan, FindsTheClusters) {
  const auto result = launch({"--nproc", "2", built("examples/gan.so")});
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_GE(last("clusters found:", result.output), 7) << result.output;
  EXPECT_GE(last(", with", result.output), 40) << result.output;
}

TEST(CartPole, LearnsToBalanceThoughTheRanksPlayUnequalNumbersOfMoves) {
  const auto result = launch({"--nproc", "3", built("examples/cart_pole.so")});
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_LT(first("game length", result.output), 50);
  EXPECT_GE(last("moves a game:", result.output), 280) << result.output;
}

TEST(CartPole, RunsWithMoreRanksThanGames) {
  const auto result = launch({"--nproc", "9", "--max-steps", "2", built("examples/cart_pole.so")});
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_GT(last("game length", result.output), 5);
}

JobResult train_gpt(const std::string& text, const std::vector<std::string>& more = {}) {
  const ScratchDir dir;
  std::vector<std::string> words{"--nproc",
                                 "3",
                                 "--log-every",
                                 "20",
                                 built("examples/char_gpt.so"),
                                 dir.write("a text.txt", text),
                                 "--steps",
                                 "120",
                                 "--context",
                                 "12",
                                 "--width",
                                 "32",
                                 "--layers",
                                 "1",
                                 "--batch",
                                 "8",
                                 "--lr",
                                 "0.02",
                                 "--sample",
                                 "80"};
  words.insert(words.end(), more.begin(), more.end());
  return launch(words);
}

std::string verses(const std::string& line_ending) {
  std::string text;
  // 69 characters, so 57 passages, and a last batch with one sample for three ranks.
  for (int line = 0; line < 3; ++line) text += "größe matters, he said" + line_ending;
  return text;
}

TEST(CharGpt, LearnsATextAndWritesIt) {
  const auto result = train_gpt(verses("\n"));
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_LT(last("loss", result.output), first("loss", result.output) / 4);
  EXPECT_THAT(result.output, HasSubstr("größe matters"));
}

TEST(CharGpt, LearnsTheSameInEachMode) {
  const double whole = last("loss", train_gpt(verses("\n")).output);
  for (const char* flag : {"--split", "--shard", "--graph", "--tensor=3", "--bfloat16"}) {
    const auto result = train_gpt(verses("\n"), {flag});
    EXPECT_EQ(result.code, 0) << result.output;
    EXPECT_NEAR(last("loss", result.output), whole,
                flag == std::string("--bfloat16") ? 0.05 : 0.002)
        << flag;
    EXPECT_THAT(result.output, HasSubstr("--- sample ---"));
  }
}

TEST(CharGpt, ReadsAWindowsFileAsAnyOther) {
  EXPECT_EQ(train_gpt("\xEF\xBB\xBF" + verses("\r\n")).output, train_gpt(verses("\n")).output);
}

TEST(CharGpt, RefusesWhatIsNotEnoughText) {
  expect_refusal(train_gpt(""), 1, {"has 0 characters", "--context"});
  expect_refusal(train_gpt(std::string("\xFF\xFEh\0i\0", 6)), 1, {"a text.txt", "UTF-8"});
  const auto trainer = built("examples/char_gpt.so");
  expect_refusal(launch({"--nproc", "6", trainer, "missing.txt"}), 1,
                 {"missing.txt", "No such file"});
  expect_refusal(launch({"--nproc", "6", trainer, "x.txt", "--steps", "many"}), 2, {"--steps"});
}

// Fashion-MNIST's four files, with noisy images whose class is the height of a bright stripe.
class FashionMnist : public testing::Test {
 protected:
  FashionMnist() {
    write_split("train", 642);  // 589 are for training, and so the last batch has one.
    write_split("t10k", 148);
  }

  JobResult train(const char* ranks, const std::vector<std::string>& more = {},
                  const ddplaunch::Variables& variables = {}) const {
    std::vector<std::string> words{"--nproc",
                                   ranks,
                                   built("examples/fashion_mnist.so"),
                                   "--data",
                                   dir_.path(),
                                   "--checkpoints",
                                   dir_.path() / "runs",
                                   "--batch",
                                   "49"};
    words.insert(words.end(), more.begin(), more.end());
    return launch(words, variables);
  }

  void write_gzip(const std::string& name, const std::string& content) const {
    gzFile file = gzopen((dir_.path() / name).c_str(), "wb");
    gzfwrite(content.data(), 1, content.size(), file);
    gzclose(file);
  }

  static std::string header(const std::vector<unsigned>& shape) {
    std::string bytes{0, 0, 8, static_cast<char>(shape.size())};
    for (const unsigned size : shape) {
      for (const unsigned shift : {24U, 16U, 8U, 0U}) bytes += static_cast<char>(size >> shift);
    }
    return bytes;
  }

  ScratchDir dir_;

 private:
  void write_split(const std::string& split, unsigned count) const {
    std::mt19937 random(count);
    std::string images = header({count, 28, 28});
    std::string labels = header({count});
    for (unsigned image = 0; image < count; ++image) {
      const auto label = random() % 10;
      labels += static_cast<char>(label);
      for (unsigned pixel = 0; pixel < 28 * 28; ++pixel) {
        images += static_cast<char>(random() % 100 + (pixel / 56 == label ? 150 : 0));
      }
    }
    write_gzip(split + "-images-idx3-ubyte.gz", images);
    write_gzip(split + "-labels-idx1-ubyte.gz", labels);
  }
};

TEST_F(FashionMnist, LearnsStopsEarlyAndTestsItsBest) {
  expect_refusal(train("2", {"--test-only"}), 2, {"finds no directory"});
  const auto result = train("2");
  EXPECT_EQ(result.code, 0) << result.output;
  EXPECT_THAT(result.output,
              testing::AllOf(HasSubstr("stopping early"), HasSubstr("restored the modules of")));
  EXPECT_GT(last("test accuracy", result.output), 0.95);
  EXPECT_THAT(result.output, testing::Not(HasSubstr("nan")));
  for (const auto& again : {train("3", {"--test-only"}), train("1")}) {
    EXPECT_EQ(last("test accuracy", again.output), last("test accuracy", result.output));
    EXPECT_EQ(count_of(again.output, "validation"), 0);
  }
}

TEST_F(FashionMnist, StopsAtTheSameEpochAfterAnInterruption) {
  const double epochs = last("stopping early, after epoch", train("2").output);
  std::filesystem::remove_all(dir_.path() / "runs");
  const auto amid_the_last = std::to_string(static_cast<int>(epochs) * 13 - 5);
  EXPECT_EQ(count_of(train("2", {}, {{"DDPLAUNCH_MAX_STEPS", amid_the_last}}).output, "early"), 0);
  EXPECT_EQ(last("stopping early, after epoch", train("2").output), epochs);
}

TEST_F(FashionMnist, RefusesADamagedFile) {
  const std::string name = "train-images-idx3-ubyte.gz";
  const std::string whole = read_file(dir_.path() / name);
  std::string flipped = whole;
  flipped[whole.size() - 6] = static_cast<char>(~whole[whole.size() - 6]);  // In the checksum.
  for (const auto& content : {whole.substr(0, whole.size() / 2), whole.substr(0, whole.size() - 2),
                              flipped, std::string()}) {
    dir_.write(name, content);
    expect_refusal(train("6"), 1, {name, "truncated or damaged"});
  }
}

TEST_F(FashionMnist, RefusesTheWrongFile) {
  const std::string name = "t10k-labels-idx1-ubyte.gz";
  write_gzip(name, header({1, 28, 28}));
  expect_refusal(train("2"), 1, {name, "not the IDX file"});
  write_gzip(name, header({4'000'000'000}));
  expect_refusal(train("2"), 1, {name, "over 1 GiB"});
  write_gzip(name, header({1}) + '\1');
  expect_refusal(train("2"), 1, {"t10k-labels", "each of the 148 images"});
  std::filesystem::remove(dir_.path() / name);
  expect_refusal(train("2"), 1, {name, "--data"});
}

}  // namespace
