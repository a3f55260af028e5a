#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

// Reads Python's pickles as plain data. It records what Python would call, and calls nothing.
// We cannot use LibTorch's Unpickler. It reads an OrderedDict, and so every state_dict, as None,
// and it trusts the sizes in the file. torch::jit::load runs the file's __setstate__.
namespace ddplaunch::pickle {

// An index into Graph::nodes. Nodes may form cycles, and node 0 is None.
using Id = std::uint32_t;

struct Node {
  enum Kind : std::uint8_t { kOther, kInteger, kText, kName, kList, kDict, kCall, kPersistent };

  Kind kind = kOther;
  bool has_keys = false;  // For a call that has made a dict of any class.
  std::int64_t integer = 0;
  std::string_view module{};  // With `text`, for a name, or for the name that is called.
  std::string_view text{};
  std::vector<Id> items{};  // The items of a list or tuple, or alternating keys and values.
  Id arguments = 0;         // Of a call, or a persistent id's own value.
  Id state = 0;
};

// A Graph points into the bytes that it was read from.
struct Graph {
  std::vector<Node> nodes;
  Id root = 0;
  std::size_t bytes = 0;  // Another pickle may follow.

  const Node& operator[](Id id) const { return nodes[id]; }
  // None if `list` is too short.
  const Node& item(const Node& list, std::size_t index) const {
    return nodes[index < list.items.size() ? list.items[index] : 0];
  }
};

// Takes any bytes. Throws an Error that says what is wrong with them.
Graph parse(std::string_view bytes);

}  // namespace ddplaunch::pickle
