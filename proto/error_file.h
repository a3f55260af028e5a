#pragma once

#include <filesystem>
#include <optional>

#include "proto/messages.h"

// torchrun's error.json, which Python's @record decorator writes.
namespace ddplaunch::proto {

void write_error_file(const std::filesystem::path& path, const Failure& failure);

// Nothing if the file is missing or incomplete.
std::optional<Failure> read_error_file(const std::filesystem::path& path);

}  // namespace ddplaunch::proto
