#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <ddplaunch/detail/batch_stream.h>
#include <ddplaunch/detail/export.h>
#include <torch/data/example.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

// How the tensors inside a batch are found and stacked.
namespace ddplaunch::detail {

template <class T, template <class...> class Template>
inline constexpr bool kIsA = false;
template <template <class...> class Template, class... Arguments>
inline constexpr bool kIsA<Template<Arguments...>, Template> = true;

template <class T>
concept PlainValue = std::is_arithmetic_v<T> || std::is_enum_v<T> || std::same_as<T, std::string>;

// A batch type of the user's own, which moves itself.
template <class T>
concept SelfMoving = !std::same_as<T, at::Tensor> && requires(T batch, c10::Device device) {
  { batch.to(device) } -> std::convertible_to<T>;
};

// Hands every tensor in `part` to `placer`. Parts of the user's own type cannot be cut.
template <bool kMustCut = false, class T>
void place(T& part, Placer& placer) {
  const auto place_each = [&](auto&... parts) { (place<kMustCut>(parts, placer), ...); };
  if constexpr (std::same_as<T, at::Tensor>) {
    placer.place(part);
  } else if constexpr (SelfMoving<T>) {
    static_assert(!kMustCut,
                  "ctx.scatter cannot cut a batch type of your own. Scatter its tensors, as a "
                  "tuple.");
    placer.place_on_arrival([&part](c10::Device device) { part = part.to(device); });
  } else if constexpr (kIsA<T, torch::data::Example>) {
    place_each(part.data);
    if constexpr (requires { part.target; }) place_each(part.target);
  } else if constexpr (kIsA<T, std::tuple> || kIsA<T, std::pair>) {
    std::apply(place_each, part);
  } else if constexpr (kIsA<T, std::vector>) {
    if constexpr (PlainValue<typename T::value_type>) {
      const Rows kept = placer.rows_to_keep(std::ssize(part));
      part.erase(part.begin() + kept.first + kept.count, part.end());
      part.erase(part.begin(), part.begin() + kept.first);
    } else {
      for (auto& element : part) place_each(element);
    }
  } else if constexpr (requires { typename T::mapped_type; }) {
    for (auto& entry : part) place_each(entry.second);
  } else {
    static_assert(PlainValue<T>,
                  "ddplaunch cannot find the tensors in this batch type. Use tensors, Examples, "
                  "tuples, vectors or maps, or give it a member `Batch to(torch::Device) const`.");
  }
}

// Whether `T` has a part of the user's own type, in which we cannot see the samples.
template <class T>
constexpr bool has_own_type() {
  if constexpr (SelfMoving<T>) {
    return true;
  } else if constexpr (kIsA<T, torch::data::Example>) {
    if constexpr (requires { &T::target; }) {
      if (has_own_type<decltype(T::target)>()) return true;
    }
    return has_own_type<decltype(T::data)>();
  } else if constexpr (kIsA<T, std::tuple> || kIsA<T, std::pair>) {
    return []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      return (has_own_type<std::tuple_element_t<kIndex, T>>() || ...);
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else if constexpr (kIsA<T, std::vector>) {
    return has_own_type<typename T::value_type>();
  } else if constexpr (requires { typename T::mapped_type; }) {
    return has_own_type<typename T::mapped_type>();
  } else {
    return false;
  }
}

DDPLAUNCH_API at::Tensor without_the_sample(const at::Tensor& once, const at::Tensor& twice);

// Turns a batch of one sample into an empty batch. `twice` has that sample twice, and so shows
// which dimensions, lists and numbers count samples.
template <class T>
void remove_the_sample(T& once, const T& twice) {
  if constexpr (std::same_as<T, at::Tensor>) {
    once = without_the_sample(once, twice);
  } else if constexpr (kIsA<T, torch::data::Example>) {
    remove_the_sample(once.data, twice.data);
    if constexpr (requires { once.target; }) remove_the_sample(once.target, twice.target);
  } else if constexpr (kIsA<T, std::tuple> || kIsA<T, std::pair>) {
    [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      (remove_the_sample(std::get<kIndex>(once), std::get<kIndex>(twice)), ...);
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else if constexpr (kIsA<T, std::vector>) {
    if constexpr (PlainValue<typename T::value_type>) {
      once.clear();
    } else {
      if (once.size() != twice.size()) once.clear();
      for (std::size_t index = 0; index < once.size(); ++index) {
        remove_the_sample(once[index], twice[index]);
      }
    }
  } else if constexpr (requires { typename T::mapped_type; }) {
    for (auto& [key, part] : once) {
      const auto other = twice.find(key);
      remove_the_sample(part, other != twice.end() ? other->second : part);
    }
  } else if constexpr (std::is_arithmetic_v<T>) {
    if (twice - once == once) once = {};
  }
}

// Runs `work`, whose random numbers come from a new generator and have no effect on the trainer's.
DDPLAUNCH_API void with_generator(std::uint64_t seed, c10::function_ref<void()> work);
DDPLAUNCH_API void warn_of_no_empty_batch(const char* reason);

// A batch of no samples. copies(n) makes a batch that has one sample n times.
template <class Batch, bool kIsList, class Copies>
Batch empty_batch(const Copies& copies, [[maybe_unused]] bool has_own_collate) {
  if constexpr (SelfMoving<Batch> || kIsList) {
    return copies(0);
  } else {
    if constexpr (has_own_type<Batch>()) {
      try {
        return copies(0);
      } catch (const std::exception& error) {
        warn_of_no_empty_batch(error.what());
      }
    }
    // Nothing can be stacked from no samples, so the shapes come from one sample.
    Batch batch = copies(1);
    if (has_own_collate) {
      with_generator(0, [&] { remove_the_sample(batch, copies(2)); });
    } else {
      remove_the_sample(batch, batch);  // We have stacked it, along dimension 0.
    }
    return batch;
  }
}

// torch::stack, with an error that says what to do about samples of different shapes.
DDPLAUNCH_API at::Tensor stack_samples(const std::vector<at::Tensor>& samples);

template <class Sample>
at::Tensor stack_field(const std::vector<Sample>& samples, at::Tensor Sample::* field) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(samples.size());
  for (const Sample& sample : samples) tensors.push_back(sample.*field);
  return stack_samples(tensors);
}

// Stacks a batch that is still a list of samples, and leaves any other as the dataset made it.
template <class Dataset, class Batch>
auto collate(Batch batch) {  // NOLINT(performance-unnecessary-value-param): one branch moves it.
  using torch::data::Example;
  using torch::data::TensorExample;
  if constexpr (std::same_as<Batch, std::vector<Example<>>>) {
    return Example<>(stack_field(batch, &Example<>::data), stack_field(batch, &Example<>::target));
  } else if constexpr (std::same_as<Batch, std::vector<TensorExample>>) {
    return TensorExample(stack_field(batch, &TensorExample::data));
  } else if constexpr (requires {
                         requires std::same_as<typename Dataset::ExampleType, at::Tensor>;
                       }) {
    return stack_samples(batch);
  } else {
    return batch;
  }
}

}  // namespace ddplaunch::detail
