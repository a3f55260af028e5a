#pragma once

#include <ddplaunch/ddplaunch.h>

#include <filesystem>

// For each, rank 0 prints a line of JSON with the worst of the ranks' figures.

// How long `wide` pauses for a checkpoint, and for torch::save.
int time_saves(ddplaunch::Context& ctx, const std::filesystem::path& directory);
// What a restore adds to the peak of host memory. The first run saves, and the second restores.
int weigh_restore(ddplaunch::Context& ctx, const std::filesystem::path& directory, int megabytes);
