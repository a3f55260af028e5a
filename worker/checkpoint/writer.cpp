#include "worker/checkpoint/writer.h"

#include <algorithm>
#include <utility>

#include "common/log.h"
#include "common/units.h"
#include "worker/comm/objects.h"

namespace ddplaunch {
namespace {

// The other ranks may be writing to a slow disk. The launcher decides when the job hangs.
constexpr std::chrono::hours kAgreementTimeout(24);

// Empty if `work` succeeds.
std::string error_of(int rank, const std::function<void()>& work) try {
  work();
  return "";
} catch (const Error& error) {
  return fmt::format("on rank {}, {}", rank, error.what());
}

}  // namespace

// Rank 0 tells the others this.
struct Writer::Start {
  std::string error;
  std::string staging{};
  std::string name{};

  BOOST_DESCRIBE_CLASS(Start, (), (error, staging, name), (), ())
};

struct Writer::Result {
  std::string error;
  std::vector<proto::StoredFile> files{};
  std::int64_t non_finite = 0;

  BOOST_DESCRIBE_CLASS(Result, (), (error, files, non_finite), (), ())
};

Writer::Writer(const ProcessGroup& group, const StatusReporter& status,
               std::filesystem::path directory, std::string token, Patience patience)
    : group_(group),
      status_(status),
      directory_(std::move(directory)),
      token_(std::move(token)),
      patience_(std::move(patience)),
      store_(group.await([&] { return group.store_for(token_)->clone(); })) {}

void Writer::reserve(const RankFiles& files) {
  if (saves_started_ == 0) host_copy_.reserve(files);
}

void Writer::start(const RankFiles& files, Task task) {
  wait();
  host_copy_.take(files, group_);
  const std::string staging = DirectoryLock::staging_name(token_, ++saves_started_);
  writing_ = std::async(std::launch::async,
                        [this, task = std::move(task), staging] { write(task, staging); });
}

void Writer::wait() {
  if (is_busy()) group_.await([&] { std::exchange(writing_, {}).get(); });
}

void Writer::check() {
  if (is_busy() && writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) wait();
}

void Writer::wait_quietly(std::chrono::milliseconds limit) const {
  if (is_busy()) writing_.wait_for(limit);
}

void Writer::write(const Task& task, const std::string& topic) const {
  const int rank = group_.rank();
  // Only rank 0 creates the staging directory, so a rank that cannot see it writes nothing.
  const auto start = decode_object<Start>(agree(topic + "/begin", "", [&](const auto& /*none*/) {
    Start made;
    made.error = error_of(rank, [&] {
      const proto::CheckpointName name = task.lock->name_for(task.manifest);
      made.name = name.text();
      task.lock->remove_old(name, task.keep, task.damaged);  // .keep may have been lowered.
      made.staging = task.lock->begin(topic, name);
    });
    return encode_object(made);
  }));
  Result own{start.error};
  if (own.error.empty()) {
    own.non_finite = host_copy_.count_non_finite();
    own.error = error_of(rank, [&] {
      own.files =
          host_copy_.write(directory_ / start.staging, patience_, [&] { status_.heartbeat(); });
    });
  }
  const std::string error = agree(topic + "/end", encode_object(own), [&](const auto& messages) {
    Result all;
    for (const std::string& message : messages) {
      const auto result = decode_object<Result>(message);
      if (all.error.empty()) all.error = result.error;
      all.files.insert(all.files.end(), result.files.begin(), result.files.end());
      all.non_finite += result.non_finite;
    }
    if (all.error.empty()) all.error = error_of(rank, [&] { commit(task, start, all); });
    if (!all.error.empty() && !start.staging.empty()) task.lock->discard(start.staging);
    return all.error;
  });
  if (!error.empty()) {
    throw Error(
        "step {} was not saved: {} The newest checkpoints before it are untouched. Mend that, as "
        "by making room{}, and run the job again.",
        task.manifest.step, error, task.keep > 1 ? " or lowering .keep" : "");
  }
  if (task.on_disk) task.on_disk();
}

void Writer::commit(const Task& task, const Start& start, const Result& all) const {
  proto::Manifest manifest = task.manifest;
  manifest.files = all.files;
  manifest.non_finite = all.non_finite;
  std::uint64_t bytes = 0;
  for (const proto::StoredFile& file : manifest.files) bytes += file.bytes;
  const auto name = proto::CheckpointName::parse(start.name).value_or(proto::CheckpointName());
  task.lock->commit(start.staging, name, manifest);
  task.lock->remove_old(name, task.keep, task.damaged);
  log_info(fmt::format(
      "saved {} ({}){}.", (directory_ / name.text()).string(),
      format_bytes(static_cast<std::int64_t>(bytes)),
      manifest.best ? fmt::format(", with {:g} at step {}", *manifest.best, manifest.step) : ""));
}

std::string Writer::agree(const std::string& topic, const std::string& message,
                          const Decide& decide) const {
  const std::string key = topic + "/decision";
  const auto messages = gather(topic + "/message", message);
  if (group_.rank() == 0) store_->set(key, decide(messages));
  store_->wait({key}, kAgreementTimeout);
  std::string decision = store_->get_to_str(key);
  gather(topic + "/received", "");  // Rank 0 may be about to exit, and it serves the store.
  if (group_.rank() == 0) store_->deleteKey(key);
  return decision;
}

// Only rank 0 waits, and only rank 0 gets the messages.
std::vector<std::string> Writer::gather(const std::string& topic,
                                        const std::string& message) const {
  const auto key_of = [&](int rank) { return fmt::format("{}/{}", topic, rank); };
  store_->set(key_of(group_.rank()), message);
  std::vector<std::string> messages;
  for (int rank = 0; group_.rank() == 0 && rank < group_.size(); ++rank) {
    store_->wait({key_of(rank)}, kAgreementTimeout);
    messages.push_back(store_->get_to_str(key_of(rank)));
    store_->deleteKey(key_of(rank));
  }
  return messages;
}

}  // namespace ddplaunch
