#include <ATen/ATen.h>
#include <ddplaunch/failure.h>
#include <ddplaunch/weights.h>
#include <fmt/ranges.h>

#include <array>
#include <filesystem>
#include <set>

#include "common/environment.h"
#include "common/files.h"
#include "common/log.h"
#include "common/units.h"
#include "proto/manifest.h"
#include "worker/formats/safetensors_file.h"
#include "worker/formats/shards.h"
#include "worker/formats/torch_file.h"
#include "worker/model/parameter_registry.h"
#include "worker/weights/key_match.h"

namespace ddplaunch {
namespace {

using std::filesystem::path;

// In the order of preference.
constexpr std::array kUsualNames{"model.safetensors", "model.safetensors.index.json",
                                 "pytorch_model.bin", "pytorch_model.bin.index.json"};

// The readers' errors say "it", so we add the file's name.
template <class Read>
auto naming_the_file(const path& file, Read read) {
  try {
    return read();
  } catch (const Error& error) {
    throw Error("cannot load {}: {} Download or save it again.", file.string(), error.what());
  }
}

// We look at the content, because .bin, .pt and .ckpt are each used for every format.
StoredTensors open_one_file(const path& file) {
  const DiskFile opened = DiskFile::open(file);
  const std::string start = opened.read_at(0, std::min<std::size_t>(opened.size(), 32));
  if (start.starts_with("version https://git-lfs")) {
    throw Error("{} is only Git LFS's pointer to the weights. Run git lfs pull.", file.string());
  }
  return naming_the_file(
      file, [&] { return is_torch_file(start) ? open_torch_file(file) : open_safetensors(file); });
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
  return tensors;
}

StoredTensors open_file(const path& file) {
  return normalized(file.extension().string()) == ".json" ? open_index(file) : open_one_file(file);
}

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

// What a file has for each of a module's tensors, and why any of that cannot be loaded.
class Fitting {
 public:
  Fitting(const std::vector<NamedTensor>& targets, const StoredTensors& stored,
          const std::string& prefix)
      : stored_(stored) {
    for (const NamedTensor& target : targets) {
      names_.insert(names_.end(), target.names.begin(), target.names.end());
    }
    for (const auto& item : stored) keys_.push_back(item.first);
    const auto matches = match_keys(names_, keys_, prefix);
    std::set<std::string> used;
    for (const NamedTensor& target : targets) {
      std::vector<std::string> own_keys;
      for (const std::string& name : target.names) {
        if (matches.contains(name)) own_keys.push_back(matches.at(name));
      }
      used.insert(own_keys.begin(), own_keys.end());
      fit(target, own_keys);
    }
    for (const std::string& key : keys_) {
      if (key.starts_with(prefix) && !used.contains(key)) report.unexpected.push_back(key);
    }
  }

  std::vector<std::string> list_report() const {
    std::vector<std::string> lines;
    // The two kinds alternate, so that a long list of one does not hide the other.
    for (std::size_t index = 0; index < std::max(report.missing.size(), report.unexpected.size());
         ++index) {
      if (index < report.missing.size()) {
        lines.push_back(fmt::format("missing: '{}'", report.missing[index]));
      }
      if (index < report.unexpected.size()) {
        lines.push_back(fmt::format("unexpected: '{}'", report.unexpected[index]));
      }
    }
    return lines;
  }

  std::string advice() const {
    if (is_quantized_) return "Use the model's weights from before they were quantized.";
    if (!copies.empty() || !misfits.empty()) {
      return misfits.empty() ? "Pass {.strict = false} to load the rest."
                             : "Build the module with the file's sizes.";
    }
    const auto prefixes = likely_prefixes(names_, keys_);
    if (prefixes.empty()) return "None of its keys is a name in the module. Is it another model's?";
    return fmt::format(R"(Pass {{.prefix = "{}"}}.)", fmt::join(prefixes, R"(" or ")"));
  }

  WeightsReport report;
  std::vector<std::string> misfits;
  std::vector<std::pair<StoredTensor, at::Tensor>> copies;

 private:
  void fit(const NamedTensor& target, const std::vector<std::string>& keys) {
    if (keys.empty()) {
      report.missing.push_back(target.names[0]);
      return;
    }
    const at::Tensor& own = target.tensor;
    const ShardSpec* shard = ParameterRegistry::active().fsdp_sharding_of(own);
    const at::IntArrayRef shape = shard != nullptr ? shard->shape : own.sizes();
    const std::size_t misfits_before = misfits.size();
    if (own.layout() != at::kStrided || own.is_meta()) {
      misfits.push_back(fmt::format("'{}' {}", keys[0], why_unsavable(own).value_or("")));
    }
    for (const std::string& key : keys) {
      const StoredTensor& source = stored_.at(key);
      if (source.dtype == at::ScalarType::Undefined) {
        misfits.push_back(fmt::format("'{}' has values of 4 or 6 bits in the file", key));
        is_quantized_ = true;
        continue;
      }
      // Integers in place of weights are quantized ones, which mean nothing without their scale.
      const bool converts =
          at::isComplexType(source.dtype) == own.is_complex() &&
          (!target.is_parameter || at::isFloatingType(source.dtype) == own.is_floating_point());
      if (shape == source.shape && converts) continue;
      misfits.push_back(fmt::format("'{}' is {} in the file and {} in the module", key,
                                    describe_shape(source.dtype, source.shape),
                                    describe_shape(own.scalar_type(), shape)));
    }
    if (misfits.size() > misfits_before) return;
    for (std::size_t other = 1; other < keys.size(); ++other) {
      if (bits_of(keys[0], own.scalar_type()).equal(bits_of(keys[other], own.scalar_type()))) {
        continue;
      }
      misfits.push_back(fmt::format("'{}' and '{}' differ in the file, but are tied in the module",
                                    keys[0], keys[other]));
    }
    const StoredTensor& full = stored_.at(keys[0]);
    copies.emplace_back(shard != nullptr ? full.part(shard->range.first, shard->range.count) : full,
                        own);
  }

  at::Tensor bits_of(const std::string& key, at::ScalarType dtype) const {
    return stored_.at(key).read().to(dtype).flatten().view(at::kByte);
  }

  const StoredTensors& stored_;
  std::vector<std::string> names_;
  std::vector<std::string> keys_;
  bool is_quantized_ = false;
};

}  // namespace

WeightsReport load_weights(detail::ModuleRef module, const std::filesystem::path& path,
                           const WeightsOptions& options) try {
  const StoredTensors stored = open_weights(path);
  const Fitting fitting(tensors_of(module), stored, options.prefix);
  const std::vector<std::string> reported = fitting.list_report();
  std::vector<std::string> problems = fitting.misfits;
  if (options.strict || fitting.copies.empty()) {
    problems.insert(problems.end(), reported.begin(), reported.end());
  }
  if (!problems.empty()) {
    throw Error("{} does not fit the module, so nothing was loaded. {}{}", path.string(),
                fitting.advice(), list_problems(problems));
  }
  InPlaceReader reader;
  for (const auto& [source, target] : fitting.copies) reader.read(source, target);
  // Only rank 0 warns, as every rank would say the same.
  if (!reported.empty() && find_variable(process_environment(), "RANK").value_or("0") == "0") {
    log_warning(
        fmt::format("{} fits the module in part:{}", path.string(), list_problems(reported)));
  }
  return fitting.report;
} catch (const Error& error) {
  throw PermanentFailure(error.what());
}

}  // namespace ddplaunch
