#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

// LibTorch reads a zip's records, but neither checks their CRCs nor tells them.
namespace ddplaunch {

// Takes an offset and a number of bytes, which both lie within the file.
using ReadBytes = std::function<std::string(std::uint64_t offset, std::size_t bytes)>;

// The CRC-32 of each record, by its name. Takes any bytes, and throws Error unless they are a zip.
std::map<std::string, std::uint32_t> read_zip_directory(std::uint64_t file_bytes,
                                                        const ReadBytes& read);

}  // namespace ddplaunch
