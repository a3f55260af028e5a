#include <ddplaunch/weights.h>

#include <random>
#include <set>

#include "common/disk_file.h"
#include "worker/formats/safetensors_file.h"
#include "worker/parallel/model.h"

namespace ddplaunch {
namespace {

// Holds one tensor on the host at a time.
void write_safetensors(const SafetensorsPlan& plan, const std::filesystem::path& path) {
  DiskFile file = DiskFile::create(path);
  file.append(plan.head);
  HostBuffer staging;
  for (const auto& field : plan.fields) {
    char* values = staging.at_least(field.bytes);
    plan.copy_out(field, values);
    file.append({values, field.bytes});
  }
  file.sync();
}

}  // namespace

void export_weights(detail::ModuleRef module, const std::filesystem::path& path) {
  if (std::set<std::string>{".pt", ".pth", ".bin", ".json"}.contains(
          normalized(path.extension().string()))) {
    throw Error(kExitUsage,
                "export_weights writes safetensors, but {} is named as another format. End its "
                "name in .safetensors.",
                path.string());
  }
  std::map<std::string, at::Tensor> named;
  // A tied weight goes under each of its names, as load_state_dict asks for them all.
  for (const ModuleTensor& own : tensors_of(module)) {
    for (const std::string& name : own.names) named[name] = own.tensor;
  }
  const SafetensorsPlan plan(std::move(named));

  // Several ranks may be doing this at once.
  const std::filesystem::path draft =
      fmt::format("{}.{:08x}.part", path.string(), std::random_device()());
  const std::filesystem::path folder = path.has_parent_path() ? path.parent_path() : ".";
  std::error_code error;
  create_directories(folder, error);
  try {
    write_safetensors(plan, draft);
    rename(draft, path, error);
    if (error) throw Error("cannot write {}: {}.", path.string(), error.message());
  } catch (const Error& failure) {
    remove(draft, error);
    throw Error("{} Check the path, and the free space there.", failure.what());
  }
  sync_directory(folder);
}

}  // namespace ddplaunch
