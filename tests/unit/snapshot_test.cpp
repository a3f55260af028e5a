#include <gmock/gmock.h>
#include <sys/stat.h>

#include <algorithm>

#include "common/free_memory.h"
#include "proto/snapshot_memory.h"
#include "tests/support/scratch_dir.h"
#include "worker/checkpoint/directory_lock.h"
#include "worker/snapshot/budget.h"
#include "worker/snapshot/node_memory.h"
#include "worker/snapshot/transfer.h"

namespace ddplaunch {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// What three nodes of two ranks hold when the snapshot and its copies are whole.
std::vector<HeldPart> parts_on_three_nodes(std::int64_t number, bool has_shards) {
  const SnapshotFacts facts{.number = number,
                            .step = 10 * number,
                            .directory = 7,
                            .world_size = 6,
                            .has_shards = static_cast<std::int16_t>(has_shards)};
  std::vector<HeldPart> held;
  for (int rank = 0; rank < 6; ++rank) {
    for (const auto kind : {SnapshotPart::kReplicated, SnapshotPart::kShared, SnapshotPart::kOwn}) {
      SnapshotPart part{
          .facts = facts, .rank = rank, .local_rank = rank % 2, .local_size = 2, .kind = kind};
      held.push_back({rank / 2, part});
      part.is_copy = true;
      if (kind != SnapshotPart::kReplicated) held.push_back({(rank / 2 + 1) % 3, part});
    }
  }
  return held;
}

std::int64_t step_after_losing(std::vector<HeldPart> held, int world_size,
                               const std::function<bool(const HeldPart&)>& is_lost) {
  std::erase_if(held, is_lost);
  return newest_complete(held, world_size, 7).value_or(SnapshotFacts()).step;
}

TEST(SnapshotChoice, IsTheNewestOfWhichNoPartIsMissing) {
  std::vector<HeldPart> held = parts_on_three_nodes(1, true);
  std::ranges::copy(parts_on_three_nodes(2, true), std::back_inserter(held));
  for (const int lost : {0, 1, 2}) {
    EXPECT_EQ(step_after_losing(held, 4, [&](const HeldPart& one) { return one.node == lost; }),
              20);
    const auto before_the_copy = [&](const HeldPart& one) {
      return one.node == lost || (one.part.is_copy && one.part.facts.number == 2);
    };
    EXPECT_EQ(step_after_losing(held, 4, before_the_copy), 10);
    EXPECT_EQ(step_after_losing(held, 2, [&](const HeldPart& one) { return one.node != lost; }), 0);
  }
  const auto half_of_each_replica = [](const HeldPart& one) {
    return one.part.kind == SnapshotPart::kReplicated && one.part.facts.number == 2 &&
           one.part.local_rank == one.node % 2;
  };
  EXPECT_EQ(step_after_losing(held, 6, half_of_each_replica), 10);
  EXPECT_EQ(newest_complete(held, 6, 8), std::nullopt);  // Another directory.

  for (HeldPart& one : held) one.part.facts.attempt = one.part.facts.number == 1 ? 1 : 0;
  EXPECT_EQ(step_after_losing(held, 6, [](const HeldPart&) { return false; }), 10);
}

TEST(SnapshotChoice, NeedsNothingOfRanksThatAreGoneUnlessThereAreShards) {
  const auto all_but_the_first = [](const HeldPart& one) { return one.node != 0; };
  EXPECT_EQ(step_after_losing(parts_on_three_nodes(1, false), 2, all_but_the_first), 10);
  EXPECT_EQ(step_after_losing(parts_on_three_nodes(1, false), 3, all_but_the_first), 0);
}

TEST(SnapshotChoice, ReadsFromTheOwnNodeWhereverItCan) {
  const std::vector<HeldPart> held = parts_on_three_nodes(1, false);
  const auto nodes_read_by = [&](int rank, int node) {
    std::vector<int> nodes;
    const auto parts = parts_to_read(held, held[0].part.facts, rank, node);
    for (const HeldPart& one : parts.value_or(std::vector<HeldPart>())) nodes.push_back(one.node);
    return nodes;
  };
  EXPECT_THAT(nodes_read_by(3, 1), testing::ElementsAre(1, 1, 1, 1));
  EXPECT_THAT(nodes_read_by(4, 2), testing::ElementsAre(2, 2, 0, 2));
  EXPECT_THAT(nodes_read_by(6, 3), testing::ElementsAre(0, 0, 0));  // A new rank has no own part.
}

TEST(SnapshotCopies, GoToAnotherHostIfThereIsOne) {
  EXPECT_EQ(distance_of_copies({"a", "b", "c"}), 1);
  EXPECT_EQ(distance_of_copies({"a", "a", "b", "b", "c", "c"}), 2);
  EXPECT_EQ(distance_of_copies({"a", "a", "a"}), 1);
}

TEST(SnapshotBudget, KeepsTheCostUnderItsShare) {
  using std::chrono::milliseconds;
  for (const int percent : {1, 3, 50}) {
    const SnapshotBudget::Clock::time_point start;
    SnapshotBudget budget(percent, start);
    auto now = start;
    milliseconds cost{};
    for (int step = 0; step < 100'000; ++step) {
      now += milliseconds(1);
      if (!budget.allows(now)) continue;
      budget.on_snapshot(now += milliseconds(5), milliseconds(5));
      budget.add_cost(milliseconds(2));
      cost += milliseconds(7);
    }
    EXPECT_LE(100 * cost, percent * (now - start));
    EXPECT_GE(150 * cost, percent * (now - start));
  }
}

TEST(SpareMemory, IsTheLeastOfTheHostAndItsCgroups) {
  const ScratchDir root;
  root.write("proc/meminfo", "MemTotal:  1000 kB\nHugePages_Total: 0\nMemAvailable:  600 kB\n");
  EXPECT_EQ(spare_memory(0.25, root.path()), 350 * 1024);
  root.write("proc/self/cgroup", "0::/job/step\n");
  root.write("sys/fs/cgroup/job/step/memory.max", "max\n");
  root.write("sys/fs/cgroup/job/memory.max", "4000\n");
  root.write("sys/fs/cgroup/job/memory.current", "3900\n");
  root.write("sys/fs/cgroup/job/memory.stat",
             "anon 1\nactive_file 200\ninactive_file 300\nshmem 9\n");
  EXPECT_EQ(spare_memory(0.25, root.path()), -400);
  root.write("proc/self/cgroup", "4:memory:/docker/not-mounted\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n");
  root.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  root.write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 100\n");
  EXPECT_EQ(spare_memory(0.25, root.path()), 3100);
}

class SnapshotMemory : public testing::Test {
 protected:
  SnapshotPart write(SnapshotPart part, const std::string& text) {
    part.bytes = text.size();
    std::ranges::copy(text, memory_.begin(part).begin());
    memory_.finish(part);
    return part;
  }
  std::string read(const SnapshotPart& part) const {
    std::string text(part.bytes, '\0');
    memory_.read(NodeMemory::start_of(part), text);
    return text;
  }
  std::int64_t bytes_taken() const {
    struct stat facts{};
    fstat(file_.get(), &facts);
    return facts.st_blocks * 512;
  }

  FileDescriptor file_ = proto::create_snapshot_memory("secret", "uid");
  std::int64_t spare_ = std::int64_t{1} << 30U;
  NodeMemory memory_{file_, [this] { return spare_; }};
};

TEST_F(SnapshotMemory, KeepsEachPartApartAndListsOnlyWholeOnes) {
  std::vector<SnapshotPart> parts;
  for (const int rank : {0, 1, 4095}) {
    for (const int side : {0, 1}) {
      for (const int place : {0, 1, 2, 3, 4}) {
        parts.push_back(
            write({.facts = {.side = static_cast<std::int16_t>(side)},
                   .local_rank = rank,
                   .kind = static_cast<SnapshotPart::Kind>(place > 2 ? place - 2 : place),
                   .is_copy = place > 2},
                  std::to_string(parts.size())));
      }
    }
  }
  for (std::size_t index = 0; index < parts.size(); ++index) {
    EXPECT_EQ(read(parts[index]), std::to_string(index));
  }
  EXPECT_EQ(memory_.list().size(), 30);
  memory_.begin(parts[3]);  // Its rank dies here.
  EXPECT_EQ(memory_.list().size(), 29);
}

TEST_F(SnapshotMemory, IsReusedByTheNextAttemptAndFreedWhenGivenUp) {
  const std::string large(std::size_t{3} << 20U, 'x');
  const SnapshotPart part = write({}, large);
  memory_.unmap();
  spare_ = 0;
  write(part, large);
  EXPECT_THAT([&] { write({.local_rank = 1}, large); },
              ThrowsMessage<Error>(HasSubstr("memory is short")));
  EXPECT_GT(bytes_taken(), 3 << 20);
  memory_.unmap();
  memory_.free_all();
  EXPECT_LT(bytes_taken(), 3 << 20);
  EXPECT_TRUE(memory_.list().empty());
}

TEST_F(SnapshotMemory, CannotBeDamagedThroughAWildPointer) {
  const SnapshotPart part{.bytes = 1};
  volatile char* byte = memory_.begin(part).data();
  memory_.finish(part);
  EXPECT_DEATH(*byte = 1, "");
}

TEST_F(SnapshotMemory, IsServedOnlyToPeersThatProveTheKey) {
  const SnapshotPart part = write({.local_rank = 2}, std::string(300'000, 'a') + "z");
  const std::string key = proto::read_snapshot_key(file_);
  Listener listener = listen_on_loopback(0);
  const std::uint16_t port = listener.port;
  const SnapshotServer server(std::move(listener), file_, key);
  for (const auto& [secret, uid] : {std::pair("other", "uid"), {"secret", "other"}}) {
    const std::string wrong = proto::read_snapshot_key(proto::create_snapshot_memory(secret, uid));
    EXPECT_THROW(SnapshotClient(kLoopbackAddress, port, wrong), PeerError);
  }
  const SnapshotClient client(kLoopbackAddress, port, key);
  std::string text(part.bytes, '\0');
  client.read(NodeMemory::start_of(part), text);
  EXPECT_EQ(text, read(part));
  EXPECT_THROW(client.read(0, {text.data(), key.size()}), PeerError);
}

TEST(DirectoryLock, GoesToALaterAttemptOfTheSameJobOnly) {
  const ScratchDir directory;
  const proto::CheckpointName name{.number = 5};
  const DirectoryLock frozen(directory.path(), "uid", 1);
  const std::string staging = frozen.begin(DirectoryLock::staging_name(frozen.token(), 1), name);
  for (const auto& [uid, attempt] : {std::pair("uid", 1), {"other", 2}, {"", 2}}) {
    EXPECT_THAT(
        [&] { DirectoryLock(directory.path(), uid, attempt); },
        ThrowsMessage<Error>(testing::ContainsRegex(R"(another job \(process .*\) saves)")));
  }
  const DirectoryLock successor(directory.path(), "uid", 2);
  EXPECT_THAT([&] { frozen.commit(staging, name, {}); },
              ThrowsMessage<Error>(HasSubstr("taken over")));
  EXPECT_THAT([&] { DirectoryLock(directory.path(), "uid", 1); },
              ThrowsMessage<Error>(HasSubstr("gone on without this node")));
}

}  // namespace
}  // namespace ddplaunch
