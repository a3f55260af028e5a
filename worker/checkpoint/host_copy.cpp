#include "worker/checkpoint/host_copy.h"

#include "common/files.h"
#include "proto/manifest.h"
#include "worker/device/cuda_facts.h"
#include "worker/device/device.h"
#include "worker/formats/non_finite.h"
#include "worker/formats/safetensors_file.h"

namespace ddplaunch {
namespace {

// A chunk of this size is still in the cache when it is written, after its checksum.
constexpr std::size_t kWriteChunkBytes = std::size_t{1} << 20U;

}  // namespace

void HostCopy::reserve(const RankFiles& files) {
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

void HostCopy::take(const RankFiles& files, const ProcessGroup& group) {
  faulting_in_ = {};
  const SafetensorsPlan shared(files.shared);
  const SafetensorsPlan own(files.own);
  const std::size_t own_start = (shared.data_bytes + 63) / 64 * 64;
  const std::size_t bytes = own_start + own.data_bytes;
  if (bytes > pinned_bytes_) pinning_.reset();  // The memory may move.
  char* memory = memory_.at_least(bytes);
  if (bytes > pinned_bytes_) {
    pinned_bytes_ = bytes;
    pinning_ = pin_host_memory({memory, bytes}, group.device());
  }
  images_.clear();
  const auto add = [&](std::string_view kind, const SafetensorsPlan& plan, char* start) {
    if (plan.fields.empty()) return;
    for (const auto& field : plan.fields) {
      plan.copy_out(field, start + field.offset, /*non_blocking=*/pinning_ != nullptr);
    }
    images_.push_back({proto::file_name_for(kind, group.rank()),
                       plan.head,
                       {start, plan.data_bytes},
                       plan.fields});
  };
  add(proto::kSharedFiles, shared, memory);
  add(proto::kRankFiles, own, memory + own_start);
  if (!pinning_) return;
  for (const c10::Device device : group.devices()) synchronize_stream(device);
}

std::int64_t HostCopy::count_non_finite() const {
  std::int64_t count = 0;
  for (const Image& image : images_) {
    for (const safetensors::Field& field : image.fields) {
      if (field.shape.empty() && field.dtype->type == at::kDouble) continue;
      count += ddplaunch::count_non_finite(image.data.substr(field.offset, field.bytes),
                                           field.dtype->type);
    }
  }
  return count;
}

// After a failed write or fsync, nobody knows what the file holds. So a retry writes all of it.
std::vector<proto::StoredFile> HostCopy::write(const std::filesystem::path& directory,
                                               const Patience& patience,
                                               const std::function<void()>& on_progress) const {
  std::vector<proto::StoredFile> written;
  for (const Image& image : images_) {
    retry(patience, [&] { written.push_back(write(image, directory, on_progress)); });
  }
  return written;
}

proto::StoredFile HostCopy::write(const Image& image, const std::filesystem::path& directory,
                                  const std::function<void()>& on_progress) {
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
  return {image.name, file.size(), checksum.text()};
}

}  // namespace ddplaunch
