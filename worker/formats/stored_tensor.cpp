#include "worker/formats/stored_tensor.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <fmt/ranges.h>

#include <span>

#include "worker/compat/tensors.h"

namespace ddplaunch {

StoredTensor StoredTensor::from_ranges(
    at::ScalarType dtype, std::vector<std::int64_t> shape,
    const std::function<void(std::int64_t first, const at::Tensor& flat)>& fill_part) {
  const auto fill = [fill_part](const at::Tensor& host) {
    const at::Tensor row_major = host.contiguous();
    fill_part(0, row_major.view(-1));
    host.copy_(row_major);
  };
  return {dtype, std::move(shape), fill, fill_part};
}

at::Tensor StoredTensor::read() const {
  at::Tensor values = at::empty(shape, dtype);
  fill(values);
  return values;
}

StoredTensor StoredTensor::part(std::int64_t first, std::int64_t count) const {
  return {dtype, {count}, [full = *this, first, count](const at::Tensor& host) {
            const at::Tensor flat = host.view(-1);
            if (full.fill_part) {
              full.fill_part(first, flat);
            } else {
              flat.copy_(full.read().view(-1).narrow(0, first, count));
            }
          }};
}

void InPlaceReader::read(const StoredTensor& stored, const at::Tensor& target) {
  const c10::InferenceMode as_it_was_made(target.is_inference());
  const at::Tensor values = target.detach();
  if (target.requires_grad()) at::autocast::clear_cache();  // It has casts of the old values.
  if (writable_view(values).numel() != values.numel()) {
    overwrite(values, stored.read());
    return;
  }
  if (values.is_cpu()) {
    stored.fill(values);
    if (!values.is_inference()) bump_version(values);
    return;
  }
  // With any other strides or dtype, the copy would go through a second tensor on the device.
  const auto options = values.options().device(at::kCPU);
  char* memory = mirror_.at_least(values.nbytes());
  const at::Tensor mirror = values.is_non_overlapping_and_dense()
                                ? at::from_blob(memory, values.sizes(), values.strides(), options)
                                : at::from_blob(memory, values.sizes(), options);
  stored.fill(mirror);
  values.copy_(mirror);
}

std::string describe_shape(at::ScalarType dtype, at::IntArrayRef shape) {
  return fmt::format("{} {}", toString(dtype), shape.vec());
}

std::string list_problems(const std::vector<std::string>& problems) {
  const auto shown = std::span(problems).first(std::min<std::size_t>(problems.size(), 20));
  std::string text = fmt::format("\n  {}", fmt::join(shown, "\n  "));
  if (shown.size() < problems.size()) {
    text += fmt::format("\n  and {} more", problems.size() - shown.size());
  }
  return text;
}

}  // namespace ddplaunch
