#include "worker/weights/weight_files.h"

#include <fmt/ranges.h>

#include <array>

#include "common/units.h"
#include "proto/manifest.h"
#include "worker/formats/frozen.h"
#include "worker/formats/safetensors_file.h"
#include "worker/formats/shards.h"

namespace ddplaunch {
namespace {

using std::filesystem::path;

// In the order of preference.
constexpr std::array kUsualNames{"model.safetensors", "model.safetensors.index.json",
                                 "pytorch_model.bin", "pytorch_model.bin.index.json"};

// We look at the content, because .bin, .pt and .ckpt are each used for every format.
StoredTensors open_one_file(const path& file) {
  const DiskFile opened = DiskFile::open(file);
  const std::string start = opened.read_at(0, std::min<std::size_t>(opened.size(), 32));
  if (start.starts_with("version https://git-lfs")) {
    throw Error("{} is only Git LFS's pointer to the weights. Run git lfs pull.", file.string());
  }
  StoredTensors tensors = naming_the_file(
      file, [&] { return is_torch_file(start) ? open_torch_file(file) : open_safetensors(file); });
  if (tensors.contains(kCompiledManifestKey)) {
    std::erase_if(tensors,
                  [](const auto& item) { return item.first.starts_with(kCompiledPrefix); });
  }
  return tensors;
}

StoredTensors open_index(const path& index) {
  const DiskFile opened = DiskFile::open(index);
  const auto file_of_key = naming_the_file(index, [&] {
    if (opened.size() > safetensors::kMaxHeaderBytes) throw Error("an index is under 100 MB.");
    return safetensors::parse_index(opened.read_at(0, opened.size()));
  });
  std::map<std::string, StoredTensors> files;
  StoredTensors tensors;
  for (const auto& [key, name] : file_of_key) {
    if (!files.contains(name)) files[name] = open_one_file(index.parent_path() / name);
    if (!tensors.insert(files[name].extract(key)).inserted) {
      throw Error("{} puts '{}' in {}, which lacks it. Get all the files from one release.",
                  index.string(), key, name);
    }
  }
  return tensors;
}

StoredTensors open_checkpoint(const path& checkpoint) {
  StoredTensors tensors;
  for (const proto::StoredFile& file : proto::read_manifest(checkpoint).files) {
    if (!file.name.starts_with(proto::kSharedFiles)) continue;
    verify_file(checkpoint, file, [] {});
    tensors.merge(open_safetensors(checkpoint / file.name));
  }
  join_shards(tensors);
  unpack_frozen(tensors);
  return tensors;
}

StoredTensors open_file(const path& file) {
  return normalized(file.extension().string()) == ".json" ? open_index(file) : open_one_file(file);
}

}  // namespace

StoredTensors open_weights(const path& path) {
  std::error_code shown_on_opening;
  if (!is_directory(path, shown_on_opening)) return open_file(path);
  for (const char* name : kUsualNames) {
    if (exists(path / name, shown_on_opening)) return open_file(path / name);
  }
  if (exists(path / proto::kManifestName, shown_on_opening)) {
    return naming_the_file(path, [&] { return open_checkpoint(path); });
  }
  throw Error("{} is no checkpoint, and holds none of {}. Name the file or the checkpoint itself.",
              path.string(), fmt::join(kUsualNames, ", "));
}

}  // namespace ddplaunch
