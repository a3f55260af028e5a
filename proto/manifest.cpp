#include "proto/manifest.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <boost/json/serialize.hpp>
#include <boost/json/value_from.hpp>
#include <boost/json/value_to.hpp>

#include "common/error.h"
#include "common/files.h"
#include "proto/json.h"

namespace ddplaunch::proto {

struct Checksum::State {
  XXH3_state_t xxh3;
};

Checksum::Checksum() : state_(std::make_shared<State>()) { XXH3_64bits_reset(&state_->xxh3); }

Checksum& Checksum::add(std::string_view bytes) {
  XXH3_64bits_update(&state_->xxh3, bytes.data(), bytes.size());
  return *this;
}

std::string Checksum::text() const {
  return fmt::format("{:016x}", XXH3_64bits_digest(&state_->xxh3));
}

BOOST_DESCRIBE_STRUCT(Manifest, (),
                      (version, step, world_size, time, best, files, non_finite, frozen))

namespace {

constexpr std::size_t kMaxManifestBytes = std::size_t{64} << 20U;
constexpr std::size_t kVerifyChunkBytes = std::size_t{1} << 20U;

}  // namespace

std::string file_name_for(std::string_view kind, int rank) {
  return fmt::format("{}{:05}.safetensors", kind, rank);
}

std::string encode_manifest(const Manifest& manifest) {
  return json::serialize(json::value_from(manifest)) + '\n';
}

Manifest decode_manifest(std::string_view text) {
  Manifest manifest;
  try {
    const json::value fields = parse_json(text);
    if (const auto version = fields.at("version").as_int64(); version > kVersionWithPartitions) {
      throw NewerFormat("its format is version {}, and this ddplaunch reads up to version {}.",
                        version, kVersionWithPartitions);
    }
    manifest = json::value_to<Manifest>(fields);
  } catch (const boost::system::system_error& error) {
    throw Error("{} is malformed: {}.", kManifestName, error.code().message());
  }
  if (manifest.files.empty()) throw Error("{} lists no files.", kManifestName);
  for (const StoredFile& file : manifest.files) {
    const bool is_ours = file.name.starts_with(kSharedFiles) || file.name.starts_with(kRankFiles);
    if (!is_ours || file.name.find('/') != std::string::npos) {
      throw Error("{} lists '{}', which is no file of a checkpoint.", kManifestName, file.name);
    }
  }
  return manifest;
}

Manifest read_manifest(const std::filesystem::path& checkpoint) {
  const DiskFile file = DiskFile::open(checkpoint / kManifestName);
  if (file.size() > kMaxManifestBytes) throw Error("{} is over 64 MiB.", kManifestName);
  return decode_manifest(file.read_at(0, file.size()));
}

void verify_size(const std::filesystem::path& checkpoint, const StoredFile& file) {
  const std::uint64_t bytes = DiskFile::open(checkpoint / file.name).size();
  if (bytes == file.bytes) return;
  throw Error("{} has {} bytes, but {} were written.", file.name, bytes, file.bytes);
}

void verify_file(const std::filesystem::path& checkpoint, const StoredFile& file,
                 const std::function<void()>& on_progress) {
  verify_size(checkpoint, file);
  const DiskFile found = DiskFile::open(checkpoint / file.name);
  Checksum checksum;
  std::string chunk;
  for (std::uint64_t done = 0; done < file.bytes; done += chunk.size()) {
    chunk.resize(std::min<std::uint64_t>(kVerifyChunkBytes, file.bytes - done));
    found.read_at(done, chunk);
    checksum.add(chunk);
    on_progress();
  }
  if (checksum.text() != file.xxh3) throw Error("{} does not match its checksum.", file.name);
}

}  // namespace ddplaunch::proto
