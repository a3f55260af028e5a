#pragma once

#include <filesystem>

namespace ddplaunch {

class Context;
using TrainerEntry = int (*)(Context&);

// Throws Error unless the file has DDPLAUNCH_MAIN, and was built for this ddplaunch and LibTorch.
void require_matching_trainer(const std::filesystem::path& path);

// Checks and loads a trainer, or throws Error. A trainer is never unloaded, because LibTorch may
// keep its operators, hooks and deleters until the process ends.
TrainerEntry load_trainer(const std::filesystem::path& path);

}  // namespace ddplaunch
