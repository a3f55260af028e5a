// The samplers that ddplaunch has for trainers.

#include <ddplaunch/sampling.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>

#include "common/error.h"
#include "worker/data/permutation.h"

namespace ddplaunch {
namespace {

using SharedWeights = std::shared_ptr<const std::vector<double>>;

// Above 0 and below 1.
double uniform_at(std::uint64_t seed, std::size_t position) {
  return (static_cast<double>(hash_pair(seed, position) >> 12U) + 0.5) * 0x1p-52;
}

void require_usable_weights(const char* sampler, const std::vector<double>& weights) {
  const auto bad = std::ranges::find_if(
      weights, [](double weight) { return !std::isfinite(weight) || weight < 0; });
  if (bad != weights.end()) {
    throw Error(kExitUsage, "weight {} of {} is {}. Weights must be finite, and 0 or more.",
                bad - weights.begin(), sampler, *bad);
  }
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  if (std::isnormal(total)) return;
  throw Error(kExitUsage, "the {} weights of {} add up to {}. Scale them to a sum of about 1.",
              weights.size(), sampler, total);
}

void require_dataset_size(const char* sampler, std::size_t expected, const Epoch& epoch) {
  if (expected == epoch.dataset_size) return;
  throw Error(kExitUsage,
              "{} was made for {} samples, but the dataset has {}. Make it for this dataset.",
              sampler, expected, epoch.dataset_size);
}

SampleOrder draw_with_replacement(SharedWeights sums, std::size_t count, std::uint64_t seed) {
  return {count, [sums = std::move(sums), seed](std::size_t position) {
            const double point = uniform_at(seed, position) * sums->back();
            return static_cast<std::size_t>(std::ranges::lower_bound(*sums, point) - sums->begin());
          }};
}

// Each sample draws an exponential waiting time whose rate is its weight, and the first ones win.
SampleOrder draw_without_replacement(const std::vector<double>& weights, std::size_t count,
                                     std::uint64_t seed) {
  std::vector<std::pair<double, std::size_t>> times;
  for (std::size_t index = 0; index < weights.size(); ++index) {
    if (weights[index] == 0) continue;
    times.emplace_back(-std::log(uniform_at(seed, index)) / weights[index], index);
  }
  std::ranges::sort(times);
  std::vector<std::size_t> order(count);
  for (std::size_t place = 0; place < count; ++place) order[place] = times[place].second;
  return order;
}

struct MixturePart {
  std::size_t first_index;
  std::size_t size;
  std::size_t first_draw;  // Among an epoch's draws, before they are shuffled.
  std::size_t draws;
};

std::vector<MixturePart> plan_mixture(const std::vector<std::size_t>& sizes,
                                      const std::vector<double>& weights, std::size_t count) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  std::vector<MixturePart> parts;
  MixturePart last{};
  double weight_so_far = 0;
  for (std::size_t part = 0; part < sizes.size(); ++part) {
    weight_so_far += weights[part];
    const auto end =
        static_cast<std::size_t>(std::round(weight_so_far / total * static_cast<double>(count)));
    const std::size_t first_draw = last.first_draw + last.draws;
    last = {last.first_index + last.size, sizes[part], first_draw, end - first_draw};
    if (weights[part] > 0 && (last.size == 0 || last.draws == 0)) {
      throw Error(kExitUsage,
                  "part {} of mixture_sampler has {} samples, and its weight gives it {} of an "
                  "epoch's {}. Neither may be 0, unless its weight is 0.",
                  part, last.size, last.draws, count);
    }
    if (last.draws > 0) parts.push_back(last);
  }
  return parts;
}

// A part goes through all its samples in a random order, across epochs, and then takes a new order.
std::size_t index_of_draw(const std::vector<MixturePart>& parts, const Epoch& epoch,
                          std::size_t draw) {
  const MixturePart& part =
      *(std::ranges::upper_bound(parts, draw, {}, &MixturePart::first_draw) - 1);
  const std::size_t earlier_draws =
      static_cast<std::size_t>(epoch.number) * part.draws + (draw - part.first_draw);
  const std::uint64_t seed =
      hash_pair(hash_pair(epoch.loader_seed, part.first_index), earlier_draws / part.size);
  return part.first_index + Permutation(part.size, seed)(earlier_draws % part.size);
}

}  // namespace

Sampler weighted_sampler(std::vector<double> weights, std::size_t count, bool replacement) {
  require_usable_weights("weighted_sampler", weights);
  const std::size_t possible = weights.size() - std::ranges::count(weights, 0.0);
  if (!replacement && count > possible) {
    throw Error(kExitUsage,
                "weighted_sampler cannot draw {} different samples, as only {} have a weight above "
                "0. Lower the count, or draw with replacement.",
                count, possible);
  }
  if (replacement) std::partial_sum(weights.begin(), weights.end(), weights.begin());
  return [shared = std::make_shared<const std::vector<double>>(std::move(weights)), count,
          replacement](const Epoch& epoch) {
    require_dataset_size("weighted_sampler", shared->size(), epoch);
    return replacement ? draw_with_replacement(shared, count, epoch.seed)
                       : draw_without_replacement(*shared, count, epoch.seed);
  };
}

Sampler mixture_sampler(const std::vector<std::size_t>& sizes, const std::vector<double>& weights,
                        std::size_t count) {
  if (sizes.size() != weights.size()) {
    throw Error(kExitUsage, "mixture_sampler has {} sizes and {} weights. Give each part both.",
                sizes.size(), weights.size());
  }
  require_usable_weights("mixture_sampler", weights);
  return [parts = plan_mixture(sizes, weights, count), count,
          total = std::accumulate(sizes.begin(), sizes.end(), std::size_t{0})](const Epoch& epoch) {
    require_dataset_size("mixture_sampler", total, epoch);
    return SampleOrder(
        count, [parts, epoch, draws = Permutation(count, epoch.seed)](std::size_t position) {
          return index_of_draw(parts, epoch, draws(position));
        });
  };
}

}  // namespace ddplaunch
