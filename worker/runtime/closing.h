#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/runtime/services.h"

// What rank 0 prints when every rank has finished: the last metrics, and a row for each rank.
namespace ddplaunch {

// This rank's part of it.
std::string closing_words(detail::Services& services);

void print_closing(Metrics& metrics, std::int64_t steps, bool is_finished,
                   const std::vector<std::string>& words_of_ranks);

}  // namespace ddplaunch
