#include "worker/checkpoint/snapshot.h"

#include "common/disk_file.h"
#include "proto/checksum.h"
#include "worker/formats/safetensors_file.h"

namespace ddplaunch {
namespace {

// It is still in the cache when it is written, after its checksum.
constexpr std::size_t kWritePieceBytes = std::size_t{1} << 20U;

}  // namespace

void Snapshot::reserve(const Share& share) {
  const std::size_t bytes =
      SafetensorsPlan(share.shared).data_bytes + SafetensorsPlan(share.own).data_bytes;
  faulting_in_ =
      std::jthread([memory = memory_.at_least(bytes), bytes](const std::stop_token& stop) {
        constexpr std::size_t kPageBytes = 4096;
        for (std::size_t done = 0; done < bytes && !stop.stop_requested(); done += kPageBytes) {
          memory[done] = 0;
        }
      });
}

void Snapshot::take(const Share& share, int rank) {
  faulting_in_ = {};
  const SafetensorsPlan shared(share.shared);
  const SafetensorsPlan own(share.own);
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
      for (std::size_t done = 0; done < part.size(); done += kWritePieceBytes) {
        const std::string_view piece = part.substr(done, kWritePieceBytes);
        checksum.add(piece);
        file.append(piece);
        on_progress();
      }
    }
    file.sync();
    written.push_back({image.name, file.size(), checksum.text()});
  }
  return written;
}

}  // namespace ddplaunch
