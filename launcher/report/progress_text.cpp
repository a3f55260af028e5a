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

std::string epoch_text(const proto::Course& course) {
  if (!course.epoch) return "";
  return fmt::format("epoch {}{}", *course.epoch + 1,
                     course.epochs ? fmt::format("/{}", *course.epochs) : "");
}

std::string percent_text(const proto::Course& course) {
  return course.fraction ? fmt::format("{:.0f}%", std::floor(100 * *course.fraction)) : "";
}

std::string rate_text(const proto::Course& course) {
  const auto rate = course.samples_per_second ? course.samples_per_second : course.steps_per_second;
  if (!rate) return "";
  return fmt::format("{} {}/s",
                     *rate < 100 ? fmt::format("{:.3g}", *rate) : fmt::format("{:.0f}", *rate),
                     course.samples_per_second ? "samples" : "steps");
}

std::string time_left_text(const proto::Course& course) {
  using std::chrono::minutes;
  if (!course.seconds_left) return "";
  const std::chrono::duration<double> exact(std::clamp(*course.seconds_left, 1.0, kLongestSeconds));
  const auto left = ceil<std::chrono::seconds>(exact);
  return fmt::format("{} left{}", format_duration(left < minutes(60) ? left : round<minutes>(left)),
                     course.is_of_epoch ? " in the epoch" : "");
}

std::string bar_text(double fraction, int columns, bool has_colour) {
  const auto room = static_cast<std::size_t>(columns - 2);
  const auto done =
      static_cast<std::size_t>(std::clamp(fraction, 0.0, 1.0) * static_cast<double>(room));
  return fmt::format("[{}{}{}{}]", has_colour ? "\x1b[32m" : "", std::string(done, '='),
                     has_colour ? "\x1b[0m" : "", std::string(room - done, ' '));
}

// fmt counts wide characters twice when it pads, and padding is the only way to ask it.
int columns_of(const std::string& text) {
  const std::size_t ample = 2 * text.size();
  return static_cast<int>(ample + text.size() - fmt::formatted_size("{:{}}", text, ample));
}

std::string joined(std::vector<std::string> parts) {
  std::erase(parts, "");
  return fmt::to_string(fmt::join(parts, "  "));
}

}  // namespace

std::string plain_progress(const proto::Course& course) {
  return joined({epoch_text(course), percent_text(course), fmt::format("step {}", course.step),
                 rate_text(course), time_left_text(course)});
}

std::string live_progress(const proto::Course& course, std::string_view metrics,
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
  const std::string step_text = fmt::format("step {}", course.step);

  const std::string head = fit(course.epoch ? epoch_text(course) : step_text);
  const std::string percent = fit(percent_text(course));
  const std::string left = fit(time_left_text(course));
  named[0] = fit(named[0]);
  const std::string rate = fit(rate_text(course));
  const bool has_bar = course.fraction && !fit(std::string(kNarrowestBar, '=')).empty();
  for (std::string& metric : named | std::views::drop(1)) metric = fit(metric);
  const std::string step = course.epoch ? fit(step_text) : "";
  // In strides, so that it does not twitch as the numbers beside it change in length.
  const std::string bar =
      has_bar ? bar_text(course.fraction.value_or(0),
                         std::min(kWidestBar, kNarrowestBar + room / 10 * 10), terminal.has_colour)
              : "";
  return joined({head, bar, percent, step, rate, left, joined(named)});
}

}  // namespace ddplaunch
