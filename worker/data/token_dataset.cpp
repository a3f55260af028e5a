#include <ATen/ATen.h>
#include <ddplaunch/datasets.h>
#include <ddplaunch/failure.h>

#include <algorithm>
#include <cstring>

#include "common/files.h"
#include "common/log.h"
#include "worker/data/permutation.h"
#include "worker/formats/mapped_file.h"
#include "worker/formats/token_file.h"

namespace ddplaunch {
namespace {

constexpr std::size_t kTokensInDigest = 64;

RawTokens raw_tokens_in(const std::filesystem::path& path, const TokenOptions& options) {
  if (!options.raw_dtype) {
    if (path.extension() != ".bin") return {};
    return {.dtype = find_dtype(&Dtype::type, at::kUInt16), .is_assumed = true};
  }
  const Dtype* dtype = find_dtype(&Dtype::type, *options.raw_dtype);
  if (dtype != nullptr && can_hold_tokens(*dtype)) return {.dtype = dtype};
  throw Error(kExitUsage, "raw_dtype is {}. Give it an integer dtype, such as torch::kUInt16",
              toString(*options.raw_dtype));
}

}  // namespace

class detail::TokenFiles {
 public:
  TokenFiles(const std::vector<std::filesystem::path>& paths, std::size_t sequence_length,
             const TokenOptions& options)
      : sequence_length_(sequence_length), digest_(sequence_length) {
    for (const std::filesystem::path& path : paths) {
      try {
        add(path, raw_tokens_in(path, options));
      } catch (const Error& error) {
        skip_or_fail(path, error, options.skip_damaged);
      }
    }
    if (samples_ > 0) return;
    throw Error(kExitUsage,
                "none of the {} token files has the {} tokens of one sample and its last target. "
                "Check the files, or lower the sequence length.",
                paths.size(), sequence_length + 1);
  }

  std::size_t sequence_length() const { return sequence_length_; }
  std::size_t samples() const { return samples_; }
  std::int64_t skipped() const { return skipped_; }
  std::uint64_t digest() const { return digest_; }

  // Fills one row of `data` and one of `targets` for each index.
  void read(c10::ArrayRef<std::size_t> indices, std::int64_t* data, std::int64_t* targets) const {
    if (indices.size() > 1 && indices.back() - indices.front() == indices.size() - 1) {
      read_ahead(indices.front(), indices.size());
    }
    for (const std::size_t index : indices) {
      const File& file = file_of(index);
      const char* first = file.content.data() + offset_of(file, index);
      widen_tokens(file.layout, first, {data, sequence_length_});
      widen_tokens(file.layout, first + file.layout.dtype->bytes, {targets, sequence_length_});
      data += sequence_length_;
      targets += sequence_length_;
    }
  }

 private:
  struct File {
    MappedFile content;
    TokenLayout layout;
    std::size_t first_sample;
  };

  void add(const std::filesystem::path& path, const RawTokens& raw) {
    const DiskFile file = DiskFile::open(path);
    const TokenLayout layout =
        find_tokens(file.read_at(0, std::min(kTokenFileStartBytes, file.size())), file.size(), raw);
    if (layout.tokens <= sequence_length_) return;
    files_.push_back({MappedFile(file), layout, samples_});
    samples_ += (layout.tokens - 1) / sequence_length_;

    std::vector<std::int64_t> first_tokens(std::min(kTokensInDigest, layout.tokens));
    widen_tokens(layout,
                 file.read_at(layout.offset, first_tokens.size() * layout.dtype->bytes).data(),
                 first_tokens);
    digest_ = hash_pair(digest_, layout.tokens);
    for (const std::int64_t token : first_tokens) digest_ = hash_pair(digest_, token);
  }

  void skip_or_fail(const std::filesystem::path& path, const Error& error, bool skip_damaged) {
    const auto* file_error = dynamic_cast<const FileError*>(&error);
    std::string text = error.what();
    if (!text.ends_with('.')) text = fmt::format("cannot read {}: {}.", path.string(), text);
    if (error.exit_code() == kExitUsage) throw Error(kExitUsage, "{}", text);
    if (skip_damaged) {
      ++skipped_;
      log_warning(text + " The dataset leaves this file out.");
      return;
    }
    text += " Repair the file, or give the dataset {.skip_damaged = true}.";
    if (file_error != nullptr && !file_error->is_missing()) throw Error("{}", text);
    throw PermanentFailure(text);
  }

  const File& file_of(std::size_t index) const {
    if (index >= samples_) {
      throw Error("the token dataset has {} samples, so it has no sample {}.", samples_, index);
    }
    return *(std::ranges::upper_bound(files_, index, {}, &File::first_sample) - 1);
  }

  std::uint64_t offset_of(const File& file, std::size_t index) const {
    return file.layout.offset +
           (index - file.first_sample) * sequence_length_ * file.layout.dtype->bytes;
  }

  // Without a shuffle, one request to the disk serves the whole batch.
  void read_ahead(std::size_t first, std::size_t count) const {
    const File& file = file_of(first);
    file.content.will_need(offset_of(file, first), offset_of(file, first + count));
  }

  std::size_t sequence_length_;
  std::vector<File> files_;
  std::size_t samples_ = 0;
  std::int64_t skipped_ = 0;
  std::uint64_t digest_;
};

TokenDataset::TokenDataset(const std::vector<std::filesystem::path>& paths,
                           std::int64_t sequence_length, const TokenOptions& options) {
  if (sequence_length < 1) {
    throw Error(kExitUsage, "the token dataset's sequence length is {}. It must be at least 1.",
                sequence_length);
  }
  files_ = std::make_shared<detail::TokenFiles>(paths, sequence_length, options);
}

torch::data::Example<> TokenDataset::get(std::size_t index) {
  const torch::data::Example<> batch = get_stacked(index);
  return {batch.data[0], batch.target[0]};
}

torch::data::Example<> TokenDataset::get_stacked(c10::ArrayRef<std::size_t> indices) const {
  const at::Tensor data = at::empty({static_cast<std::int64_t>(indices.size()),
                                     static_cast<std::int64_t>(files_->sequence_length())},
                                    at::kLong);
  const at::Tensor targets = at::empty_like(data);
  files_->read(indices, data.data_ptr<std::int64_t>(), targets.data_ptr<std::int64_t>());
  return {data, targets};
}

std::optional<std::size_t> TokenDataset::size() const { return files_->samples(); }
std::int64_t TokenDataset::skipped_files() const { return files_->skipped(); }
std::uint64_t TokenDataset::content_digest() const { return files_->digest(); }

at::Tensor decode_npy(std::string_view bytes) {
  npy::Header header;
  try {
    header = npy::parse_header(bytes, bytes.size());
  } catch (const Error& error) {
    throw PermanentFailure(fmt::format("the array cannot be decoded, as {}.", error.what()));
  }
  if (header.is_column_major) std::ranges::reverse(header.shape);
  at::Tensor array = at::empty(header.shape, header.dtype->type);
  auto* values = static_cast<char*>(array.mutable_data_ptr());
  std::ranges::copy(bytes.substr(header.data_offset), values);
  for (std::size_t at = 0; header.is_big_endian && at < header.data_bytes;
       at += header.dtype->bytes) {
    std::reverse(values + at, values + at + header.dtype->bytes);
  }
  if (!header.is_column_major) return array;
  std::vector<std::int64_t> dims;
  for (std::int64_t dim = array.dim() - 1; dim >= 0; --dim) dims.push_back(dim);
  return array.permute(dims).contiguous();
}

}  // namespace ddplaunch
