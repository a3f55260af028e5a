#include <ATen/ATen.h>
#include <ddplaunch/failure.h>
#include <ddplaunch/weights.h>
#include <fmt/ranges.h>

#include <set>

#include "common/environment.h"
#include "common/log.h"
#include "worker/formats/safetensors_file.h"
#include "worker/model/digest.h"
#include "worker/model/parameter_registry.h"
#include "worker/weights/float8.h"
#include "worker/weights/key_match.h"
#include "worker/weights/weight_files.h"

namespace ddplaunch {
namespace {

// Files from before PyTorch 0.4.1 lack this buffer, and load_state_dict does not miss it either.
bool is_count_of_batch_norm(const std::string& name,
                            const std::map<std::string, std::string>& matches) {
  const std::size_t last_part = name.rfind('.') + 1;
  return name.substr(last_part) == "num_batches_tracked" &&
         matches.contains(name.substr(0, last_part) + "running_mean");
}

// What a file has for each of a module's tensors, and why any of that cannot be loaded.
class Fitting {
 public:
  Fitting(const std::vector<NamedTensor>& targets, const StoredTensors& stored, std::string prefix)
      : stored_(stored) {
    for (const NamedTensor& target : targets) {
      names_.insert(names_.end(), target.names.begin(), target.names.end());
    }
    for (const auto& item : stored) keys_.push_back(item.first);
    auto matches = match_keys(names_, keys_, prefix);
    if (matches.empty() && prefix.empty()) {
      // A list has no name for its state_dict, so the user need not give one.
      const auto likely = likely_prefixes(names_, keys_);
      if (likely.size() == 1 && is_in_list(likely[0])) {
        prefix = likely[0];
        matches = match_keys(names_, keys_, prefix);
      }
    }
    for (const auto& [name, key] : matches) used.insert(key);
    for (const NamedTensor& target : targets) {
      std::vector<std::string> own_keys;
      for (const std::string& name : target.names) {
        if (matches.contains(name)) own_keys.push_back(matches.at(name));
      }
      if (!own_keys.empty() || !is_count_of_batch_norm(target.name(), matches)) {
        fit(target, own_keys);
      }
    }
    check_frozen();
    for (const auto& [key, rest] : keys_under(keys_, prefix)) {
      // Lists beside the weights hold other things, such as a log.
      if (!used.contains(key) && (!stored.at(key).is_in_list || !prefix.empty())) {
        report.unexpected.push_back(key);
      }
    }
  }

  std::vector<std::string> list_report() const {
    std::vector<std::string> lines;
    // The two kinds alternate, so that a long list of one does not hide the other.
    for (std::size_t index = 0; index < std::max(report.missing.size(), report.unexpected.size());
         ++index) {
      if (index < report.missing.size()) {
        const std::string& name = report.missing[index];
        lines.push_back(fmt::format("missing: '{}'{}", name,
                                    other_base_.contains(name) ? kFrozenWithOtherValues : ""));
      }
      if (index < report.unexpected.size()) {
        lines.push_back(fmt::format("unexpected: '{}'", report.unexpected[index]));
      }
    }
    return lines;
  }

  bool has_match() const { return !copies.empty() || !frozen_.empty(); }

  std::string advice() const {
    if (is_quantized_) return "Use the model's weights from before they were quantized.";
    if (misfits.empty() && !other_base_.empty()) {
      return "It leaves out frozen parameters. First load the base weights with which its run "
             "started, or pass {.strict = false} to keep the module's.";
    }
    if (has_match() || !misfits.empty()) {
      return misfits.empty() ? "Pass {.strict = false} to load the rest."
                             : "Build the module with the file's sizes.";
    }
    const auto prefixes = likely_prefixes(names_, keys_);
    if (prefixes.empty()) return "None of its keys is a name in the module. Is it another model's?";
    return fmt::format(R"(Pass {{.prefix = "{}"}}.)", fmt::join(prefixes, R"(" or ")"));
  }

  WeightsReport report;
  std::set<std::string> used;  // The keys that will be read.
  std::vector<std::string> misfits;
  std::vector<std::pair<StoredTensor, at::Tensor>> copies;

 private:
  static constexpr const char* kFrozenWithOtherValues = ", which was frozen with other values";

  // A checkpoint has only the digest of such a parameter, so the module must have its values.
  void check_frozen() {
    ParameterRegistry& registry = ParameterRegistry::active();
    Tensors parameters;
    std::vector<std::uint64_t> local;
    for (const auto& [target, digest] : frozen_) {
      parameters.push_back(target.tensor);
      local.push_back(local_digest_of(target.tensor, registry));
    }
    const std::vector<std::uint64_t> digests = full_digests(parameters, local, registry);
    for (std::size_t index = 0; index < frozen_.size(); ++index) {
      const auto& [target, digest] = frozen_[index];
      if (digests[index] == digest) continue;
      report.missing.push_back(target.name());
      other_base_.insert(target.name());
    }
  }

  bool is_in_list(const std::string& prefix) const {
    return std::ranges::all_of(keys_under(keys_, prefix),
                               [&](const auto& item) { return stored_.at(item.first).is_in_list; });
  }

  void fit(const NamedTensor& target, const std::vector<std::string>& keys) {
    if (keys.empty()) {
      report.missing.push_back(target.names[0]);
      return;
    }
    const at::Tensor& own = target.tensor;
    const Layout layout = ParameterRegistry::active().layout_of(own);
    const at::IntArrayRef shape = layout.full_shape(own);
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
    if (const auto digest = stored_.at(keys[0]).digest) {
      frozen_.emplace_back(target, *digest);
      return;
    }
    for (std::size_t other = 1; other < keys.size(); ++other) {
      if (bits_of(keys[0], own.scalar_type()).equal(bits_of(keys[other], own.scalar_type()))) {
        continue;
      }
      misfits.push_back(fmt::format("'{}' and '{}' differ in the file, but are tied in the module",
                                    keys[0], keys[other]));
    }
    copies.emplace_back(layout.own_part_of(with_scale(keys[0], own)), own);
  }

  // A module that has the scale itself, or keeps 8 bits, takes the values as they are.
  StoredTensor with_scale(const std::string& key, const at::Tensor& target) {
    const auto scale = find_scale(stored_, key);
    if (!scale || at::isFloat8Type(target.scalar_type()) || !used.insert(*scale).second) {
      return stored_.at(key);
    }
    if (auto scaled = times_scale(stored_.at(key), stored_.at(*scale))) return *scaled;
    misfits.push_back(
        fmt::format("'{}' has 8 bits, and it is not clear how '{}' ({}) scales it", key, *scale,
                    describe_shape(stored_.at(*scale).dtype, stored_.at(*scale).shape)));
    is_quantized_ = true;
    return stored_.at(key);
  }

  at::Tensor bits_of(const std::string& key, at::ScalarType dtype) const {
    return stored_.at(key).read().to(dtype).flatten().view(at::kByte);
  }

  const StoredTensors& stored_;
  std::vector<std::string> names_;
  std::vector<std::string> keys_;
  std::vector<std::pair<NamedTensor, std::uint64_t>> frozen_;
  std::set<std::string> other_base_;  // Those of frozen_ whose digests differ.
  bool is_quantized_ = false;
};

}  // namespace

WeightsReport load_weights(detail::ModuleRef module, const std::filesystem::path& path,
                           const WeightsOptions& options) try {
  const StoredTensors stored = open_weights(path);
  const Fitting fitting(tensors_of(module), stored, options.prefix);
  const std::vector<std::string> reported = fitting.list_report();
  std::vector<std::string> problems = fitting.misfits;
  if (options.strict || !fitting.has_match()) {
    problems.insert(problems.end(), reported.begin(), reported.end());
  }
  if (!problems.empty()) {
    throw Error("{} does not fit the module, so nothing was loaded. {}{}", path.string(),
                fitting.advice(), list_problems(problems));
  }
  for (const std::string& key : fitting.used) {
    if (const auto& verify = stored.at(key).verify) naming_the_file(path, verify);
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
