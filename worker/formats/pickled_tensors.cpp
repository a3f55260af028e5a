#include "worker/formats/pickled_tensors.h"

#include "common/error.h"

namespace ddplaunch {
namespace {

using pickle::Graph;
using pickle::Node;

constexpr std::size_t kMaxNesting = 100;
// A small pickle can refer to one dict from many places, and so describe a huge tree.
constexpr std::size_t kMaxWalkBytes = std::size_t{256} << 20U;
constexpr std::size_t kBytesOfAVisit = 32;
constexpr std::size_t kMaxStorageKeyBytes = 64;

// The places in the arguments of torch._utils._rebuild_tensor_v2 and _v3, and in a storage's id.
enum TensorArgument : std::uint8_t {
  kStorage,
  kOffset,
  kShape,
  kStrides,
  kRequiresGrad,
  kHooks,
  kDtypeOfV3
};
enum StorageField : std::uint8_t { kTag, kClass, kKey, kDevice, kCount, kViewOfAnother };

const Dtype* dtype_of_storage(const Node& type) {
  if (type.text == "UntypedStorage") return find_dtype(&Dtype::in_python, "uint8");
  return type.text.empty() ? nullptr : find_dtype(&Dtype::storage_class, type.text);
}

std::string key_of_storage(const Graph& graph, const Node& id) {
  return std::string(graph.item(id, kKey).text.substr(0, kMaxStorageKeyBytes));
}

class Walk {
 public:
  explicit Walk(const Graph& graph) : graph_(graph) { visit(graph[graph.root], ""); }

  std::map<std::string, PickledTensor> found;

 private:
  // NOLINTBEGIN(misc-no-recursion): as deep as kMaxNesting.
  void visit(const Node& node, const std::string& name) {
    spend(name.size());
    if (std::ranges::count(path_, &node) > 0) return;  // An object that refers to its parent.
    if (path_.size() == kMaxNesting) throw Error("its pickle nests over {} deep.", kMaxNesting);
    path_.push_back(&node);
    const Node& arguments = graph_[node.arguments];
    if (node.has_keys) {
      visit_entries(node, name);
    } else if (node.kind == Node::kList && modules_ == 0) {
      visit_items(node, name);
    } else if (node.kind == Node::kCall && node.text == "OrderedDict") {
      // Python 2 passes the entries to the constructor, as a list of pairs.
      for (const pickle::Id pair : graph_.item(arguments, 0).items) {
        visit_entries(graph_[pair], name);
      }
    } else if (node.kind == Node::kCall && node.text.starts_with("_rebuild_from_type")) {
      // A tensor of a subclass, or one with attributes: (function, class, arguments, attributes).
      visit_call(graph_.item(arguments, 0).text, graph_.item(arguments, 2), name);
    } else if (node.kind == Node::kCall && !visit_call(node.text, arguments, name)) {
      ++modules_;
      visit(graph_[node.state], name);  // A module, whose attributes are a dict.
      --modules_;
    }
    path_.pop_back();
  }

  // False if `function` neither makes a tensor nor wraps one.
  bool visit_call(std::string_view function, const Node& arguments, const std::string& name) {
    if (function.starts_with("_rebuild_tensor_v")) {
      add_tensor(arguments, /*is_v3=*/function.ends_with('3'), name);
    } else if (function.starts_with("_rebuild_parameter") || function == "restore_type_tag") {
      visit(graph_.item(arguments, 0), name);
    } else {
      return false;
    }
    return true;
  }

  // A tensor that lies directly in a list has no name, and so is no weight.
  void visit_items(const Node& list, const std::string& name) {
    spend(list.items.size());
    for (std::size_t index = 0; index < list.items.size(); ++index) {
      const Node& item = graph_.item(list, index);
      if (item.has_keys || item.state != 0 || (item.kind == Node::kList && !item.items.empty())) {
        visit(item, fmt::format("{}{}{}", name, name.empty() ? "" : ".", index));
      }
    }
  }

  void visit_entries(const Node& dict, const std::string& name) {
    spend(0);
    for (std::size_t index = 0; index + 1 < dict.items.size(); index += 2) {
      const Node& key = graph_.item(dict, index);
      const Node& value = graph_.item(dict, index + 1);
      const bool is_in_the_name =  // A whole Python module keeps its tensors in these.
          key.text != "_parameters" && key.text != "_buffers" && key.text != "_modules";
      const std::string part =
          key.kind == Node::kInteger ? std::to_string(key.integer) : std::string(key.text);
      visit(value,
            is_in_the_name ? fmt::format("{}{}{}", name, name.empty() ? "" : ".", part) : name);
    }
  }
  // NOLINTEND(misc-no-recursion)

  void spend(std::size_t bytes) {
    spent_ += kBytesOfAVisit + bytes;
    if (spent_ > kMaxWalkBytes) throw Error("its pickle has too many keys to be a state_dict.");
  }

  std::vector<std::int64_t> sizes_in(const Node& list) const {
    std::vector<std::int64_t> sizes;
    for (std::size_t index = 0; index < std::min(list.items.size(), kMaxDimensions + 1); ++index) {
      sizes.push_back(size_in(graph_.item(list, index)));
    }
    return sizes;
  }

  static std::int64_t size_in(const Node& node) {
    return node.kind == Node::kInteger ? node.integer : -1;
  }

  void add_tensor(const Node& arguments, bool is_v3, const std::string& name) {
    const Node& storage = graph_[graph_.item(arguments, kStorage).arguments];
    PickledTensor tensor{
        .storage = key_of_storage(graph_, storage),
        .dtype = is_v3 ? find_dtype(&Dtype::in_python, graph_.item(arguments, kDtypeOfV3).text)
                       : dtype_of_storage(graph_.item(storage, kClass)),
        .offset = size_in(graph_.item(arguments, kOffset)),
        .shape = sizes_in(graph_.item(arguments, kShape)),
        .strides = sizes_in(graph_.item(arguments, kStrides))};
    // A last argument says that the values are to be negated or conjugated.
    const Node& flags = graph_.item(arguments, kDtypeOfV3 + (is_v3 ? 1 : 0));
    if (tensor.dtype == nullptr || !flags.items.empty() ||
        !graph_.item(storage, kViewOfAnother).items.empty()) {
      return;
    }
    tensor.is_in_list = std::ranges::count(path_, Node::kList, &Node::kind) > 0;
    tensor.reach_bytes = reach_of(tensor, name);
    spend(sizeof tensor + 2 * sizeof(std::int64_t) * tensor.shape.size());
    found.insert_or_assign(name, std::move(tensor));
  }

  static std::uint64_t reach_of(const PickledTensor& tensor, const std::string& name) {
    const auto bytes = bytes_of(*tensor.dtype, tensor.shape);
    std::int64_t end = 0;
    bool is_sound = bytes && tensor.offset >= 0 && tensor.strides.size() == tensor.shape.size() &&
                    !__builtin_add_overflow(tensor.offset, 1, &end);
    for (std::size_t dim = 0; is_sound && dim < tensor.shape.size(); ++dim) {
      std::int64_t span = 0;
      is_sound = tensor.strides[dim] >= 0 &&
                 !__builtin_mul_overflow(tensor.shape[dim] - 1, tensor.strides[dim], &span) &&
                 !__builtin_add_overflow(end, span, &end);
    }
    if (is_sound && bytes == 0) return 0;
    const auto reach = is_sound ? bytes_of(*tensor.dtype, {&end, 1}) : std::nullopt;
    if (!reach) throw Error("'{}' has a shape or strides that no tensor can have.", name);
    return *reach;
  }

  const Graph& graph_;
  std::vector<const Node*> path_;
  std::size_t spent_ = 0;
  int modules_ = 0;  // On the path. A module's lists hold no weights of its state_dict.
};

}  // namespace

std::map<std::string, PickledTensor> find_tensors(const Graph& graph) { return Walk(graph).found; }

std::map<std::string, std::uint64_t> find_storages(const Graph& graph) {
  std::map<std::string, std::uint64_t> storages;
  for (const Node& node : graph.nodes) {
    const Node& id = graph[node.arguments];
    if (node.kind != Node::kPersistent || graph.item(id, kTag).text != "storage") continue;
    if (const Dtype* dtype = dtype_of_storage(graph.item(id, kClass))) {
      storages[key_of_storage(graph, id)] = dtype->bytes;
    }
  }
  return storages;
}

}  // namespace ddplaunch
