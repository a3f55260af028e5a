#include "tests/support/private_network.h"

#include <fmt/format.h>
#include <sched.h>
#include <sys/mount.h>

#include "common/error.h"
#include "tests/support/job.h"

void PrivateNetwork::SetUp() {
  std::string lack;
  programs_.emplace_back("ip");
  for (const std::string& program : programs_) {
    if (Job({"sh", "-c", R"(command -v "$0")", program}).finish().code != 0) lack = program;
  }
  // The mounts are ours alone too, so that the named networks and /etc/hosts go when we do.
  if (lack.empty() && (unshare(CLONE_NEWNET | CLONE_NEWNS) != 0 ||
                       mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
                       mount("tmpfs", "/run", "tmpfs", 0, nullptr) != 0)) {
    lack = "the right to make namespaces (" + ddplaunch::errno_text() + ")";
  }
  if (lack.empty()) {
    run({"ip", "link", "set", "lo", "up"});
    return;
  }
  ASSERT_EQ(std::getenv("REQUIRE_CLUSTER_TESTS"), nullptr) << "This test needs " << lack;
  GTEST_SKIP() << "This test needs " << lack << ". Run scripts/test as root, on Debian.";
}

std::string PrivateNetwork::run(const Words& command) {
  const JobResult result = Job(command).finish();
  if (result.code != 0) throw std::runtime_error(command[0] + " has failed:\n" + result.output);
  return result.output;
}

void PrivateNetwork::name_hosts(const std::string& lines) const {
  run({"mount", "--bind", scratch_.write("hosts", "127.0.0.1 localhost\n" + lines), "/etc/hosts"});
}

void PrivateNetwork::add_hosts(int count) const {
  run({"ip", "link", "add", "switch", "up", "type", "bridge"});
  std::string names;
  for (int host = 0; host < count; ++host) {
    const std::string name = fmt::format("host{}", host);
    run({"ip", "netns", "add", name});
    run({"ip", "link", "add", name, "up", "master", "switch", "type", "veth", "peer", "name",
         "eth0", "netns", name});
    run({"ip", "-n", name, "address", "add", fmt::format("10.9.0.1{}/24", host), "dev", "eth0"});
    run({"ip", "-n", name, "address", "add", fmt::format("fd09::1{}/64", host), "dev", "eth0",
         "nodad"});
    for (const char* link : {"lo", "eth0"}) run({"ip", "-n", name, "link", "set", link, "up"});
    names += fmt::format("10.9.0.1{0} host{0}\n", host);
  }
  name_hosts(names + "127.0.1.1 misnamed\n");
}

PrivateNetwork::Words PrivateNetwork::on_host(int host, const Words& command) {
  const std::string name = fmt::format("host{}", host);
  Words words{
      "ip", "netns", "exec", name, "unshare", "--uts", "sh", "-c", R"(hostname "$0" && exec "$@")",
      name};
  words.insert(words.end(), command.begin(), command.end());
  return words;
}

void PrivateNetwork::cut_off(int host) {
  run({"ip", "link", "set", fmt::format("host{}", host), "nomaster"});
}

void PrivateNetwork::reconnect(int host) {
  run({"ip", "link", "set", fmt::format("host{}", host), "master", "switch"});
}
