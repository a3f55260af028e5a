#pragma once

#include <filesystem>

#include "common/files.h"
#include "worker/formats/stored_tensor.h"
#include "worker/formats/torch_file.h"

namespace ddplaunch {

// Opens a file, an index, their folder or a checkpoint. Throws Error.
StoredTensors open_weights(const std::filesystem::path& path);

// The readers' errors say "it", so we add the file's name.
template <class Read>
auto naming_the_file(const std::filesystem::path& file, const Read& read) {
  try {
    return read();
  } catch (const FileError&) {
    throw;
  } catch (const OtherFormat& error) {
    throw Error("cannot load {}: {}", file.string(), error.what());
  } catch (const Error& error) {
    throw Error("cannot load {}: {} Download or save it again.", file.string(), error.what());
  }
}

}  // namespace ddplaunch
