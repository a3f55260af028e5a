#include <ddplaunch/webdataset.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <ranges>

#include "worker/readers/tar_file.h"

namespace ddplaunch {
namespace {

struct SampleFileName {
  std::string key;
  std::string extension;
};

// Nothing for a file that belongs to no sample, such as README, macOS's ._0.jpg or __index__/a.txt.
std::optional<SampleFileName> split_name(std::string_view name) {
  const std::string_view top = name.substr(0, name.find('/'));
  if (top.size() >= 4 && top.starts_with("__") && top.ends_with("__")) return std::nullopt;
  const std::size_t base = name.rfind('/') + 1;
  const std::size_t dot = name.find('.', base);
  if (dot == std::string_view::npos || dot == base) return std::nullopt;
  SampleFileName parts{std::string(name.substr(0, dot)), std::string(name.substr(dot + 1))};
  for (char& letter : parts.extension) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return parts;
}

class WebDatasetReader final : public ShardReader<WebDatasetSample> {
 public:
  explicit WebDatasetReader(const std::filesystem::path& path) : tar_(path) { find_next_file(); }

  std::optional<WebDatasetSample> next() override {
    if (!file_) return std::nullopt;
    std::string key = file_->key;
    WebDatasetSample::Files files;
    for (; file_ && file_->key == key; find_next_file()) {
      if (files.emplace(file_->extension, tar_.read()).second) continue;
      throw tar_.damage(fmt::format("sample {:?} has a second {:?} file", key, file_->extension));
    }
    return WebDatasetSample(std::move(key), std::move(files));
  }

  // It reads only the headers, unless the file is compressed.
  std::int64_t skip(std::int64_t count) override {
    std::int64_t skipped = 0;
    for (; skipped < count && file_; ++skipped) {
      const std::string key = file_->key;
      while (file_ && file_->key == key) find_next_file();
    }
    return skipped;
  }

 private:
  void find_next_file() {
    file_.reset();
    while (!file_) {
      const std::optional<std::string> name = tar_.next_name();
      if (!name) return;
      file_ = split_name(*name);
    }
  }

  TarFile tar_;
  std::optional<SampleFileName> file_;  // Whose content comes next.
};

}  // namespace

const std::string& WebDatasetSample::at(std::string_view extension) const {
  if (const auto found = files_->find(extension); found != files_->end()) return found->second;
  throw PermanentFailure(
      fmt::format("{:?} has no {:?} file, only {}. A sample's files must follow each other", key_,
                  extension, *files_ | std::views::keys));
}

ShardStream<WebDatasetSample> webdataset_stream(const std::vector<std::filesystem::path>& shards,
                                                const std::vector<std::int64_t>& lengths) {
  const auto open = [](const std::filesystem::path& path) {
    return std::make_unique<WebDatasetReader>(path);
  };
  if (lengths.empty()) return {shards, open};
  if (lengths.size() != shards.size()) {
    throw Error(kExitUsage, "webdataset_stream has {} shards and {} lengths. Give one for each.",
                shards.size(), lengths.size());
  }
  const auto by_path = std::make_shared<std::map<std::string, std::int64_t>>();
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    (*by_path)[shards[shard]] = lengths[shard];
  }
  return {shards, open, [by_path](const std::filesystem::path& path) { return by_path->at(path); }};
}

}  // namespace ddplaunch
