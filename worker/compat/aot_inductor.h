#pragma once

#include <torch/csrc/inductor/aoti_runner/model_container_runner.h>

#include <filesystem>
#include <memory>
#include <string>

#include "common/error.h"

namespace ddplaunch {

using AotRunner = torch::inductor::AOTIModelContainerRunner;

// Loads a library of AOTInductor's. A file beside it, whose name ends in .json, lists the operators
// that it calls by name. One thread at a time may use the result.
inline std::unique_ptr<AotRunner> load_aot_library(const std::filesystem::path& library,
                                                   const std::string& target, c10::Device device) {
  const auto& makers = torch::inductor::getAOTIModelRunnerRegistry();
  const auto maker = makers.find(target);
  if (maker == makers.end()) throw Error("this LibTorch cannot run code for {}.", target);
  // With threads, the runner would record and query events, which a CUDA graph's capture forbids.
  return maker->second(library.string(), 1, device.str(), "", /*run_single_threaded=*/true);
}

}  // namespace ddplaunch
