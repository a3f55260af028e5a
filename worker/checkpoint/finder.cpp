#include "worker/checkpoint/finder.h"

#include <ranges>

#include "common/log.h"
#include "common/units.h"
#include "worker/comm/collectives.h"
#include "worker/formats/pieces.h"
#include "worker/formats/safetensors_file.h"

namespace ddplaunch {

std::vector<proto::CheckpointName> Finder::list(proto::Series series) const {
  std::string listed;
  fail_together(group_, [&] {
    if (group_.rank() != 0) return;
    for (const auto& name : list_checkpoints(directory_, series)) listed += name.text() + ' ';
  });
  std::vector<proto::CheckpointName> names;
  for (const std::string& text : split_list(all_gather(group_, listed)[0])) {
    if (const auto name = proto::CheckpointName::parse(text)) names.push_back(*name);
  }
  return names;
}

std::optional<FoundCheckpoint> Finder::newest_whole(proto::Series series) {
  for (const proto::CheckpointName& name : list(series)) {
    if (damaged_.contains(name)) continue;
    const std::filesystem::path checkpoint = directory_ / name.text();
    std::optional<FoundCheckpoint> found;
    const auto error = first_error(group_, [&] { found = open(checkpoint); });
    if (!error) return found;
    if (error->exit_code() == kExitUsage) throw Error(*error);
    damaged_.insert(name);
    if (group_.rank() != 0) continue;
    log_warning(
        fmt::format("{} is damaged, and is left as it is: {}", checkpoint.string(), error->what()));
  }
  return std::nullopt;
}

bool Finder::has_found_damage(proto::Series series) const {
  return std::ranges::count(damaged_, series, &proto::CheckpointName::series) > 0;
}

FoundCheckpoint Finder::open(const std::filesystem::path& checkpoint) const try {
  const proto::Manifest manifest = proto::read_manifest(checkpoint);
  // The shared files first, as they are the large ones and so go to different ranks.
  std::vector<proto::StoredFile> files = manifest.files;
  std::ranges::sort(files, std::greater(), &proto::StoredFile::name);
  for (auto index = static_cast<std::size_t>(group_.rank()); index < files.size();
       index += static_cast<std::size_t>(group_.size())) {
    verify_file(checkpoint, files[index], [&] { group_.lockstep().beat(); });
  }

  FoundCheckpoint found{.path = checkpoint, .world_size = manifest.world_size};
  const std::string own = proto::file_name_for(proto::kRankFiles, group_.rank());
  found.rank_is_new =
      group_.rank() > 0 && std::ranges::count(files, own, &proto::StoredFile::name) == 0;
  for (const proto::StoredFile& file : files | std::views::reverse) {
    if (file.name != own && !file.name.starts_with(proto::kSharedFiles)) continue;
    try {
      found.tensors.merge(open_safetensors(checkpoint / file.name));
    } catch (const Error& error) {
      throw Error("{}: {}", file.name, error.what());
    }
  }
  join_pieces(found.tensors);
  return found;
} catch (const proto::NewerFormat& error) {
  throw Error(kExitUsage, "cannot restore {}: {} Use the ddplaunch that wrote it.",
              checkpoint.string(), error.what());
}

}  // namespace ddplaunch
