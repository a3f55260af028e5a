#include "worker/checkpoint/writer.h"

#include <utility>

#include "common/log.h"
#include "common/units.h"

namespace ddplaunch {
namespace {

// In the exchange, a failure is its message after this mark.
constexpr char kFailureMark = '!';

std::string word_for(int rank, const std::function<std::string()>& work) {
  try {
    return work();
  } catch (const Error& error) {
    return fmt::format("{}on rank {}, {}", kFailureMark, rank, error.what());
  }
}

}  // namespace

Writer::Writer(const Group& group, std::filesystem::path directory, std::string token)
    : group_(group),
      directory_(std::move(directory)),
      token_(std::move(token)),
      exchange_(group, token_) {}

void Writer::reserve(const Share& share) {
  if (drafts_ == 0) snapshot_.reserve(share);
}

void Writer::start(const Share& share, Task task) {
  wait();
  snapshot_.take(share, group_.rank());
  writing_ = std::async(std::launch::async,
                        [this, task = std::move(task),
                         draft = Keeper::draft_name(token_, ++drafts_)] { write(task, draft); });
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

void Writer::write(const Task& task, const std::string& draft) const {
  const int rank = group_.rank();
  // Only rank 0 makes the draft, so a rank that has been cut off from it can write nothing.
  const std::string begun = exchange_.settle(draft + "/begin", "", [&](const auto& /*words*/) {
    return word_for(rank, [&] {
      task.keeper->begin(draft);
      return "";
    });
  });
  const std::string part = !begun.empty() ? begun : word_for(rank, [&] {
    return proto::encode_files(
        snapshot_.write(directory_ / draft, [&] { group_.lockstep().beat(); }));
  });
  const std::string failure = exchange_.settle(draft + "/end", part, [&](const auto& parts) {
    const auto failed = std::ranges::find_if(
        parts, [](const auto& word) { return word.starts_with(kFailureMark); });
    std::string verdict = failed != parts.end() ? *failed : word_for(rank, [&] {
      commit(task, draft, parts);
      return "";
    });
    if (!verdict.empty()) task.keeper->discard(draft);
    return verdict;
  });
  if (!failure.empty()) {
    throw Error(
        "step {} was not saved: {} The checkpoints before it are untouched. Mend that, as by "
        "making room or lowering .keep, and run the job again.",
        task.manifest.step, failure.substr(1));
  }
  if (task.on_disk) task.on_disk();
}

void Writer::commit(const Task& task, const std::string& draft,
                    const std::vector<std::string>& parts) const {
  proto::Manifest manifest = task.manifest;
  std::uint64_t bytes = 0;
  for (const std::string& part : parts) {
    for (proto::StoredFile& file : proto::decode_files(part)) {
      bytes += file.bytes;
      manifest.files.push_back(std::move(file));
    }
  }
  const proto::CheckpointName name = task.keeper->commit(draft, manifest);
  task.keeper->remove_old(name, task.keep, task.damaged);
  log_info(fmt::format(
      "saved {} ({}){}.", (directory_ / name.text()).string(),
      format_bytes(static_cast<std::int64_t>(bytes)),
      manifest.best ? fmt::format(", with {:g} at step {}", *manifest.best, manifest.step) : ""));
}

}  // namespace ddplaunch
