#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "common/file_descriptor.h"
#include "worker/compat/aot_inductor.h"

namespace ddplaunch {

// The native code of one graph. It is in memory that has no name, so a rank that is killed leaves
// no file. The code is loaded at its first run, when its device is known.
class CompiledLibrary {
 public:
  CompiledLibrary(std::string_view library, std::string_view operators, std::string target);

  // It releases each input after that input's last use. `name` is for errors.
  std::vector<at::Tensor> run(std::vector<at::Tensor> inputs, c10::Device device,
                              const std::string& name);

 private:
  std::unique_ptr<AotRunner> load(c10::Device device, const std::string& name) const;

  FileDescriptor library_;
  FileDescriptor operators_;
  std::string target_;
  std::mutex mutex_;
  std::map<c10::DeviceIndex, std::unique_ptr<AotRunner>> runners_;
};

}  // namespace ddplaunch
