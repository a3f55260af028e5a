#include "launcher/report/progress_text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <vector>

#include "common/units.h"

namespace ddplaunch {
namespace {

constexpr int kNarrowestBar = 12;
constexpr int kWidestBar = 32;
constexpr double kLongestSeconds = 1e9;

std::string epoch_text(const proto::TrainingProgress& progress) {
  if (!progress.epoch) return "";
  return fmt::format("epoch {}{}", *progress.epoch + 1,
                     progress.epochs ? fmt::format("/{}", *progress.epochs) : "");
}

std::string percent_text(const proto::TrainingProgress& progress) {
  return progress.fraction ? fmt::format("{:.0f}%", std::floor(100 * *progress.fraction)) : "";
}

std::string rate_text(const proto::TrainingProgress& progress) {
  const auto rate =
      progress.samples_per_second ? progress.samples_per_second : progress.steps_per_second;
  if (!rate) return "";
  return fmt::format("{} {}/s",
                     *rate < 100 ? fmt::format("{:.3g}", *rate) : fmt::format("{:.0f}", *rate),
                     progress.samples_per_second ? "samples" : "steps");
}

std::string time_left_text(const proto::TrainingProgress& progress) {
  using std::chrono::minutes;
  if (!progress.seconds_left) return "";
  const std::chrono::duration<double> exact(
      std::clamp(*progress.seconds_left, 1.0, kLongestSeconds));
  const auto left = ceil<std::chrono::seconds>(exact);
  return fmt::format("{} left{}", format_duration(left < minutes(60) ? left : round<minutes>(left)),
                     progress.is_of_epoch ? " in the epoch" : "");
}

std::string bar_text(double fraction, int columns, bool has_colour) {
  const auto room = static_cast<std::size_t>(columns - 2);
  const auto done =
      static_cast<std::size_t>(std::clamp(fraction, 0.0, 1.0) * static_cast<double>(room));
  return fmt::format("[{}{}{}{}]", has_colour ? "\x1b[32m" : "", std::string(done, '='),
                     has_colour ? "\x1b[0m" : "", std::string(room - done, ' '));
}

// The display width. fmt counts a wide character as two columns, but shows that only by padding.
int columns_of(const std::string& text) {
  const std::size_t ample = 2 * text.size();
  return static_cast<int>(ample + text.size() - fmt::formatted_size("{:{}}", text, ample));
}

std::string joined(std::vector<std::string> parts) {
  std::erase(parts, "");
  return fmt::to_string(fmt::join(parts, "  "));
}

}  // namespace

std::string plain_progress(const proto::TrainingProgress& progress) {
  return joined({epoch_text(progress), percent_text(progress),
                 fmt::format("step {}", progress.step), rate_text(progress),
                 time_left_text(progress)});
}

std::string live_progress(const proto::TrainingProgress& progress, std::string_view metrics,
                          const Terminal& terminal) {
  // The last column stays empty, or some terminals go on to the next line.
  int room = terminal.columns - 1 + 2;
  const auto fit = [&](const std::string& part) {
    if (part.empty() || columns_of(part) + 2 > room) return std::string();
    room -= columns_of(part) + 2;
    return part;
  };
  std::vector<std::string> named;
  for (const auto line : metrics | std::views::split('\n')) {
    named.emplace_back(line.begin(), line.end());
  }
  named.resize(std::max<std::size_t>(named.size(), 1));
  const std::string step_text = fmt::format("step {}", progress.step);

  const std::string head = fit(progress.epoch ? epoch_text(progress) : step_text);
  const std::string percent = fit(percent_text(progress));
  const std::string left = fit(time_left_text(progress));
  named[0] = fit(named[0]);
  const std::string rate = fit(rate_text(progress));
  const bool has_bar = progress.fraction && !fit(std::string(kNarrowestBar, '=')).empty();
  for (std::string& metric : named | std::views::drop(1)) metric = fit(metric);
  const std::string step = progress.epoch ? fit(step_text) : "";
  // The bar's width changes in steps of 10, so it stays still as the numbers change in length.
  const std::string bar =
      has_bar ? bar_text(progress.fraction.value_or(0),
                         std::min(kWidestBar, kNarrowestBar + room / 10 * 10), terminal.has_colour)
              : "";
  return joined({head, bar, percent, step, rate, left, joined(named)});
}

}  // namespace ddplaunch
