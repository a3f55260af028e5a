// ddplaunch inspect.

#include <boost/json/value_from.hpp>
#include <iostream>

#include "common/error.h"
#include "common/files.h"
#include "common/units.h"
#include "launcher/cli/commands.h"
#include "launcher/report/job_text.h"
#include "proto/checkpoint_listing.h"
#include "proto/json.h"
#include "proto/manifest.h"

namespace ddplaunch {
namespace {

constexpr const char* kCheckpointRow = "{:<16}  {:>9}  {:>5}  {:>9}  {:<19}  {}\n";

struct Finding {
  std::string name;
  std::optional<proto::Manifest> manifest{};
  std::int64_t bytes = 0;
  std::string integrity = "whole";
  std::optional<std::string> problem{};
};

std::vector<std::filesystem::path> checkpoints_at(const std::filesystem::path& directory) {
  std::error_code shown_below;
  if (exists(directory / proto::kManifestName, shown_below)) return {canonical(directory)};
  std::vector<std::filesystem::path> paths;
  try {
    for (const auto series : {proto::Series::kSteps, proto::Series::kBest}) {
      for (const auto& name : list_checkpoints(directory, series)) {
        paths.push_back(directory / name.text());
      }
    }
  } catch (const Error& error) {
    throw Error(kExitUsage, "{} Give the directory that ctx.checkpoints got.", error.what());
  }
  return paths;
}

Finding examine(const std::filesystem::path& checkpoint) {
  Finding finding{.name = checkpoint.filename()};
  try {
    const auto& files = finding.manifest.emplace(proto::read_manifest(checkpoint)).files;
    for (const auto& file : files) finding.bytes += static_cast<std::int64_t>(file.bytes);
    for (const auto& file : files) verify_file(checkpoint, file, [] {});
  } catch (const Error& error) {
    const bool is_newer = dynamic_cast<const proto::NewerFormat*>(&error) != nullptr;
    const auto* unread = dynamic_cast<const FileError*>(&error);
    const bool is_unreadable = unread != nullptr && !unread->is_missing();
    finding.integrity = is_newer || is_unreadable ? "unknown" : "damaged";
    finding.problem = error.what();
  }
  return finding;
}

std::string finding_as_row(const Finding& finding) {
  std::string state = finding.integrity + (finding.problem ? ": " + *finding.problem : "");
  if (!finding.manifest) {
    return fmt::format(kCheckpointRow, finding.name, "-", "-", "-", "-", state);
  }
  const proto::Manifest& manifest = *finding.manifest;
  if (const std::int64_t count = manifest.non_finite.value_or(0); count > 0) {
    state += fmt::format(" ({} values are not finite)", count);
  }
  if (const std::int64_t count = manifest.frozen.value_or(0); count > 0) {
    state += fmt::format(" (without {} frozen tensor{})", count, count == 1 ? "" : "s");
  }
  return fmt::format(kCheckpointRow, finding.name, manifest.step, manifest.world_size,
                     format_bytes(finding.bytes), local_time(manifest.time),
                     state + (manifest.best ? fmt::format(" (value {:g})", *manifest.best) : ""));
}

std::string finding_as_json(const Finding& finding) {
  boost::json::object fields{{"version", proto::kVersion},
                             {"name", finding.name},
                             {"integrity", finding.integrity},
                             {"problem", boost::json::value_from(finding.problem)}};
  if (const auto& manifest = finding.manifest) {
    fields.insert({{"step", manifest->step},
                   {"world_size", manifest->world_size},
                   {"bytes", finding.bytes},
                   {"time", manifest->time},
                   {"best", boost::json::value_from(manifest->best)},
                   {"non_finite", boost::json::value_from(manifest->non_finite)},
                   {"frozen", manifest->frozen.value_or(0)}});
  }
  return proto::valid_json(fields) + '\n';
}

}  // namespace

int run_inspect(const Inspection& inspection) {
  const auto checkpoints = checkpoints_at(inspection.directory);
  if (checkpoints.empty()) throw Error("{} holds no checkpoints.", inspection.directory);
  if (!inspection.json) {
    std::cout << fmt::format(kCheckpointRow, "checkpoint", "step", "ranks", "size", "saved",
                             "integrity");
  }
  int code = kExitSuccess;
  for (const auto& checkpoint : checkpoints) {
    const Finding finding = examine(checkpoint);
    std::error_code gone;
    if (finding.problem && !exists(checkpoint, gone)) continue;  // A running job has removed it.
    std::cout << (inspection.json ? finding_as_json(finding) : finding_as_row(finding))
              << std::flush;
    if (finding.problem) code = kExitFailure;
  }
  return code;
}

}  // namespace ddplaunch
