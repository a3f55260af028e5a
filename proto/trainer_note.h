#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>

namespace ddplaunch::proto {

// The ELF note that DDPLAUNCH_MAIN puts in a trainer: the versions that it was compiled with.
struct TrainerNote {
  using Version = std::array<std::uint32_t, 3>;

  Version ddplaunch;
  Version libtorch;
};

// Reads the file without loading it. Throws Error unless it is a complete library or executable.
std::optional<TrainerNote> find_trainer_note(const std::filesystem::path& path);

}  // namespace ddplaunch::proto
