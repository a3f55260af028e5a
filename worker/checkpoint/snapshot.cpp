#include "worker/checkpoint/snapshot.h"

#include "common/files.h"
#include "proto/manifest.h"
#include "worker/formats/safetensors_file.h"

namespace ddplaunch {
namespace {

// A chunk of this size is still in the cache when it is written, after its checksum.
constexpr std::size_t kWriteChunkBytes = std::size_t{1} << 20U;

}  // namespace

void Snapshot::reserve(const RankFiles& files) {
  const std::size_t bytes =
      SafetensorsPlan(files.shared).data_bytes + SafetensorsPlan(files.own).data_bytes;
  faulting_in_ =
      std::jthread([memory = memory_.at_least(bytes), bytes](const std::stop_token& stop) {
        constexpr std::size_t kPageBytes = 4096;
        for (std::size_t done = 0; done < bytes && !stop.stop_requested(); done += kPageBytes) {
          memory[done] = 0;
        }
      });
}

void Snapshot::take(const RankFiles& files, int rank) {
  faulting_in_ = {};
  const SafetensorsPlan shared(files.shared);
  const SafetensorsPlan own(files.own);
  const std::size_t own_start = (shared.data_bytes + 63) / 64 * 64;
  char* memory = memory_.at_least(own_start + own.data_bytes);
  images_.clear();
  const auto add = [&](std::string_view kind, const SafetensorsPlan& plan, char* start) {
    if (plan.fields.empty()) return;
    for (const auto& field : plan.fields) plan.copy_out(field, start + field.offset);
    images_.push_back({proto::file_name_for(kind, rank), plan.head, {start, plan.data_bytes}});
  };
  add(proto::kSharedFiles, shared, memory);
  add(proto::kRankFiles, own, memory + own_start);
}

std::vector<proto::StoredFile> Snapshot::write(const std::filesystem::path& directory,
                                               const std::function<void()>& on_progress) const {
  std::vector<proto::StoredFile> written;
  for (const Image& image : images_) {
    DiskFile file = DiskFile::create(directory / image.name);
    proto::Checksum checksum;
    for (const std::string_view part : {std::string_view(image.head), image.data}) {
      for (std::size_t done = 0; done < part.size(); done += kWriteChunkBytes) {
        const std::string_view chunk = part.substr(done, kWriteChunkBytes);
        checksum.add(chunk);
        file.append(chunk);
        on_progress();
      }
    }
    file.sync();
    written.push_back({image.name, file.size(), checksum.text()});
  }
  return written;
}

}  // namespace ddplaunch
