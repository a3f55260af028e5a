// Who gets into a job of several nodes. The strangers here are the test's own sockets.

#include <arpa/inet.h>
#include <fmt/format.h>
#include <sys/socket.h>

#include <csignal>

#include "launcher/net/admission.h"
#include "proto/cluster.h"
#include "tests/integration/nodes.h"

namespace {

namespace proto = ddplaunch::proto;
using ddplaunch::FileDescriptor;

constexpr const char* kSecret = "correct-horse";

class Wire {
 public:
  explicit Wire(FileDescriptor socket) : socket_(std::move(socket)) {
    const timeval deadline{.tv_sec = 60, .tv_usec = 0};
    setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &deadline, sizeof deadline);
  }

  static Wire to(std::uint16_t port) {
    FileDescriptor own(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
    if (connect(own.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
      throw std::runtime_error("cannot connect");
    }
    return Wire(std::move(own));
  }

  void write(const std::string& bytes) const {
    send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }
  void tell(const proto::ClusterMessage& message) const { write(encode_for_cluster(message)); }

  // Empty once the other side has hung up.
  std::string line() const {
    std::string text;
    errno = 0;
    for (char next = 0; !text.ends_with('\n') && recv(socket_.get(), &next, 1, 0) == 1;) {
      text += next;
    }
    if (errno == EAGAIN) throw std::runtime_error("the launcher neither answers nor hangs up");
    return text;
  }

  template <class Message>
  Message expect() const {
    return std::get<Message>(proto::decode_from_cluster(line()).value_or(proto::Heartbeat()));
  }

 private:
  FileDescriptor socket_;
};

class Admission : public testing::Test {
 protected:
  Job start(int node, const std::vector<std::string>& flags = {},
            const char* secret = kSecret) const {
    ddplaunch::Variables variables;
    if (secret != nullptr) variables["DDPLAUNCH_SECRET"] = secret;
    return nodes_.start(node, shell_ranks(1, "echo ran with [$DDPLAUNCH_SECRET]", flags),
                        variables);
  }

  // As a launcher that has the secret.
  Wire join(proto::Join facts) const {
    Wire wire = Wire::to(nodes_.port());
    ddplaunch::ClusterOptions cluster;
    cluster.job = facts.job = "mine";
    cluster.secret = kSecret;
    facts.proof = ddplaunch::Proofs(cluster, wire.expect<proto::Hello>().nonce, "").of_node;
    wire.tell(facts);
    wire.expect<proto::Welcome>();
    return wire;
  }

  Launchers nodes_{"2", {"--rdzv-id", "mine"}};
};

TEST_F(Admission, TakesTheJobsIdAndItsSecretHoweverThatWasSaved) {
  const ScratchDir dir;
  Job leader = start(0);
  expect_refusal(start(1, {"--rdzv-id", "other"}).finish(), 2, {"the job there is not 'other'"});
  expect_refusal(start(1, {}, "wrong").finish(), 2, {"secret is not node 0's"});
  expect_refusal(start(1, {}, nullptr).finish(), 2, {"only one of them has one"});
  expect_refusal(start(1, {}, " ").finish(), 2, {"DDPLAUNCH_SECRET is empty"});
  expect_refusal(start(1, {"--secret-file", dir.path()}).finish(), 2, {"cannot read the secret"});
  EXPECT_EQ(count_of(start(1, {"--dry-run"}).finish().output, kSecret), 0);
  const std::string file = dir.write("secret", fmt::format("\xEF\xBB\xBF{}\r\n", kSecret));
  Job member = start(1, {"--secret-file", file}, nullptr);
  expect_both(leader, member, 0, {"ran with []"});
}

TEST_F(Admission, StrangersAreDroppedAndKeepNobodyOut) {
  Job leader = start(0);
  leader.await("waiting");
  for (const std::string& bytes :
       {std::string("GET / HTTP/1.1\r\n\r\n"), std::string("\0\xff\n", 3),
        std::string(1 << 20, '['), encode_for_cluster(proto::StopRequested{SIGKILL}),
        std::string(R"({"version": 1, "ty)")}) {
    const Wire stranger = Wire::to(nodes_.port());
    stranger.expect<proto::Hello>();
    stranger.write(bytes);
    EXPECT_EQ(stranger.line(), "");
  }
  std::vector<Wire> idlers;
  idlers.reserve(400);
  for (int count = 0; count < 400; ++count) idlers.push_back(Wire::to(nodes_.port()));
  Job member = start(1);
  expect_both(leader, member, 0, {"ran with"});
}

TEST_F(Admission, TheSecretIsNotOnTheWireAndWhatIsThereServesOnce) {
  std::optional<Job> member;
  std::string overheard;
  {
    const auto impostor = ddplaunch::listen_on_loopback(nodes_.port());
    member.emplace(nodes_.command(1, {"true"}),
                   ddplaunch::Variables{{"DDPLAUNCH_SECRET", kSecret}});
    const Wire wire(FileDescriptor(accept4(impostor.socket.get(), nullptr, nullptr, SOCK_CLOEXEC)));
    wire.tell(proto::Hello{"a nonce"});
    overheard = wire.line();
    const auto join =
        std::get<proto::Join>(proto::decode_from_cluster(overheard).value_or(proto::Heartbeat()));
    wire.tell(proto::Welcome{join.proof});
    wire.tell(proto::Start());
    expect_refusal(member->finish(), 2, {"does not have the job's secret"});
  }
  EXPECT_EQ(count_of(overheard, kSecret), 0);

  Job leader = start(0);
  leader.await("waiting");
  const Wire replay = Wire::to(nodes_.port());
  replay.expect<proto::Hello>();
  replay.write(overheard);
  EXPECT_THAT(replay.expect<proto::Refusal>().reason, testing::HasSubstr("secret"));
}

TEST_F(Admission, AnotherVersionIsNamed) {
  Job leader = start(0);
  leader.await("waiting");
  const Wire wire =
      join({.host = "old", .node_rank = 1, .settings = {{"ddplaunch's version", "0.0.9"}}});
  EXPECT_EQ(wire.expect<proto::Ending>().exit_code, 2);
  expect_refusal(leader.finish(), 2, {"ddplaunch's version is 0.0.9 on old and "});
}

TEST_F(Admission, AMemberThatTalksNonsenseIsLost) {
  Job leader = start(0);
  leader.await("waiting");
  const Wire wire = join({.host = "odd", .node_rank = 1});
  wire.tell(proto::RankExited{.rank = 99, .code = 3});
  wire.tell(proto::RankExited{.rank = 0, .code = 3});
  wire.write("nonsense\n");
  expect_ending(leader.finish(), 125,
                {"node 1 on odd, with rank 1, was lost: its launcher has sent nonsense"});
}

}  // namespace
