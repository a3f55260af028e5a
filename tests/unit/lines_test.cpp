#include "launcher/output/lines.h"

#include <gmock/gmock.h>

#include <array>
#include <deque>
#include <random>
#include <sstream>

namespace ddplaunch {
namespace {

struct Lines : testing::Test {
  std::string shown;
  Screen screen{[this](std::string_view text) { shown += text; }};
};

void tick_twice(LineStream& stream, bool any_line) {
  stream.tick(any_line);
  stream.tick(any_line);
}

TEST_F(Lines, ComeWholeAndInOrderHoweverTheirBytesInterleave) {
  std::mt19937 random(3);
  std::array<std::string, 3> written;
  {
    std::deque<LineStream> streams;
    for (const char* prefix : {"0", "1", "2"}) streams.emplace_back(screen, prefix);
    for (int chunk = 0; chunk < 5000; ++chunk) {
      std::string bytes(random() % 9, '\n');
      for (char& byte : bytes) byte = random() % 6 == 0 ? '\n' : static_cast<char>(random());
      std::erase(bytes, '\r');
      const std::size_t stream = random() % 3;
      written.at(stream) += bytes;
      streams[stream].feed(bytes);
      streams[stream].tick(/*any_line=*/false);
    }
    for (std::size_t stream = 0; stream < 3; ++stream) {
      streams[stream].feed(written.at(stream).ends_with('\n') ? "" : "\n");
    }
  }
  std::array<std::string, 3> read;
  std::istringstream lines(shown);
  for (std::string line; std::getline(lines, line);) {
    read.at(line.at(0) - '0') += line.substr(1) + '\n';
  }
  for (std::string& bytes : written) bytes += bytes.ends_with('\n') ? "" : "\n";
  EXPECT_EQ(read, written);
}

TEST_F(Lines, ALastLineGetsAnEndOnlyIfAnotherFollows) {
  LineStream(screen, "").feed("one");
  EXPECT_EQ(shown, "one");
  LineStream(screen, "").feed("two\r\n");
  EXPECT_EQ(shown, "one\ntwo\r\n");
}

TEST_F(Lines, ABarIsShownAsItMovesAndKeepsItsPrefix) {
  LineStream bar(screen, "[0]");
  bar.feed("\r10%");
  tick_twice(bar, false);
  bar.feed("\r20%");
  bar.tick(false);
  EXPECT_EQ(shown, "\r[0]10%\r[0]20%");
  LineStream(screen, "").feed("news\n");
  bar.feed(" done\r\n");
  EXPECT_EQ(shown, "\r[0]10%\r[0]20%\nnews\n\r[0]20% done\r\n");
}

TEST_F(Lines, APromptIsShownOnlyWhereThatCanDoNoHarm) {
  LineStream stream(screen, "");
  stream.feed("(Pdb) ");
  tick_twice(stream, false);
  EXPECT_EQ(shown, "");
  tick_twice(stream, true);
  stream.feed("ok\n");
  EXPECT_EQ(shown, "(Pdb) ok\n");
}

TEST_F(Lines, AnEndlessLineIsPassedOnInPartsAndUnchanged) {
  LineStream stream(screen, "");
  const std::string part(LineStream::kMaxLineBytes / 2, 'x');
  for (int count = 0; count < 5; ++count) stream.feed(part);
  EXPECT_EQ(shown.size(), 4 * part.size());
  stream.feed("\n");
  EXPECT_EQ(shown, std::string(5 * part.size(), 'x') + '\n');
}

TEST(History, KeepsTheLastBytesAndStartsAtALineAfterAGap) {
  History history(8);
  EXPECT_EQ(history.since(0), "");
  history.append("ab\ncd");
  EXPECT_EQ(history.since(1), "b\ncd");
  history.append("e\nfgh\ni");
  EXPECT_EQ(history.since(5), "e\nfgh\ni");
  EXPECT_EQ(history.since(0), "fgh\ni");
  history.append("0123456789abcdefg\n");
  EXPECT_EQ(history.since(0), "abcdefg\n");
}

}  // namespace
}  // namespace ddplaunch
