#pragma once

#include <boost/describe/class.hpp>
#include <boost/json/serialize.hpp>
#include <boost/json/value_from.hpp>
#include <boost/json/value_to.hpp>
#include <string>
#include <string_view>

#include "proto/json.h"

// How ranks send each other small values: standard containers, and structs that Boost describes.
namespace ddplaunch {

template <class Object>
std::string encode_object(const Object& object) {
  return boost::json::serialize(boost::json::value_from(object), {.allow_infinity_and_nan = true});
}

template <class Object>
Object decode_object(std::string_view text) {
  return boost::json::value_to<Object>(proto::parse_json(text, /*allow_nan=*/true));
}

}  // namespace ddplaunch
