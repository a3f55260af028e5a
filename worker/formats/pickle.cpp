#include "worker/formats/pickle.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "common/error.h"

namespace ddplaunch::pickle {
namespace {

// One tensor takes about thirty operations.
constexpr std::size_t kMaxOperations = 8'000'000;

// The opcodes of protocols 2 to 5 that torch.save and LibTorch write.
enum Opcode : std::uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kPop = '0',
  kPopToMark = '1',
  kBytes = 'B',
  kShortBytes = 'C',
  kFloat = 'G',
  kInt4 = 'J',
  kInt1 = 'K',
  kInt2 = 'M',
  kNone = 'N',
  kPersistentId = 'Q',
  kReduce = 'R',
  kString = 'T',
  kShortString = 'U',
  kUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kGet = 'h',
  kLongGet = 'j',
  kPut = 'q',
  kLongPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProtocol = 0x80,
  kNewObject = 0x81,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kTrue = 0x88,
  kFalse = 0x89,
  kLong = 0x8a,
  kLongLong = 0x8b,
  kShortUnicode = 0x8c,
  kLongUnicode = 0x8d,
  kLongBytes = 0x8e,
  kEmptySet = 0x8f,
  kAddItems = 0x90,
  kFrozenSet = 0x91,
  kNewObjectWithKeywords = 0x92,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
  kByteArray = 0x96,
  kReadOnlyBuffer = 0x98,
};

class Machine {
 public:
  explicit Machine(std::string_view bytes) : all_(bytes), rest_(bytes) {
    graph_.nodes.emplace_back();
  }

  Graph run() && {
    for (std::size_t operations = 0; operations < kMaxOperations; ++operations) {
      const auto opcode = static_cast<std::uint8_t>(take_number(1));
      if (opcode == kStop) {
        graph_.root = pop();
        graph_.bytes = all_.size() - rest_.size();
        return std::move(graph_);
      }
      if (!read_value(opcode) && !combine(opcode) && !keep_books(opcode)) {
        throw malformed(fmt::format("the unknown operation {:#04x}", opcode));
      }
    }
    throw Error("its pickle has over {} parts. Save the state_dict alone.", kMaxOperations);
  }

 private:
  // Each of these three returns whether it has handled the opcode.
  bool read_value(std::uint8_t opcode) {
    switch (opcode) {
      case kNone:
        stack_.push_back(0);
        break;
      case kTrue:
        push_integer(1);
        break;
      case kFalse:
        push_integer(0);
        break;
      case kInt1:
        push_integer(take_number(1));
        break;
      case kInt2:
        push_integer(take_number(2));
        break;
      case kInt4:
        push_signed(take(4));
        break;
      case kLong:
        push_signed(take(take_number(1)));
        break;
      case kLongLong:
        push_signed(take(take_number(4)));
        break;
      case kLongUnicode:
      case kLongBytes:
      case kByteArray:
        push({.kind = Node::kText, .text = take(take_number(8))});
        break;
      case kFloat:
        push({.text = take(8)});
        break;
      case kBytes:
      case kString:
      case kUnicode:
        push({.kind = Node::kText, .text = take(take_number(4))});
        break;
      case kShortBytes:
      case kShortString:
      case kShortUnicode:
        push({.kind = Node::kText, .text = take(take_number(1))});
        break;
      case kGlobal:
        push({.kind = Node::kName, .module = take_line(), .text = take_line()});
        break;
      case kEmptyTuple:
      case kEmptyList:
      case kEmptySet:
        push({.kind = Node::kList});
        break;
      case kEmptyDict:
        push({.kind = Node::kDict});
        break;
      default:
        return false;
    }
    return true;
  }

  bool combine(std::uint8_t opcode) {
    switch (opcode) {
      case kTuple1:
      case kTuple2:
      case kTuple3:
        push({.kind = Node::kList, .items = pop(opcode - kTuple1 + 1U)});
        break;
      case kTuple:
      case kFrozenSet:
        push({.kind = Node::kList, .items = pop_to_mark()});
        break;
      case kAppend:
        extend(pop(1));
        break;
      case kSetItem:
      case kSetItems:
        extend(opcode == kSetItem ? pop(2) : pop_to_mark());
        changeable_top().has_keys = true;
        break;
      case kAppends:
      case kAddItems:
        extend(pop_to_mark());
        break;
      case kPersistentId:
        push({.kind = Node::kPersistent, .arguments = pop()});
        break;
      case kStackGlobal: {
        const auto two = pop(2);
        push({.kind = Node::kName, .module = graph_[two[0]].text, .text = graph_[two[1]].text});
        break;
      }
      case kReduce:
      case kNewObject:
      case kNewObjectWithKeywords: {
        const auto two = pop(opcode == kNewObjectWithKeywords ? 3 : 2);
        const Node& callee = graph_[two[0]];
        push({.kind = Node::kCall,
              .module = callee.module,
              .text = callee.text,
              .arguments = two[1]});
        break;
      }
      case kBuild: {
        const Id state = pop();
        changeable_top().state = state;
        break;
      }
      default:
        return false;
    }
    return true;
  }

  bool keep_books(std::uint8_t opcode) {
    switch (opcode) {
      case kProtocol:
        take(1);
        break;
      case kFrame:
        take(8);
        break;
      case kReadOnlyBuffer:
        break;
      case kPop:
        pop();
        break;
      case kPopToMark:
        pop_to_mark();
        break;
      case kMark:
        marks_.push_back(stack_.size());
        break;
      case kPut:
        remember(take_number(1));
        break;
      case kLongPut:
        remember(take_number(4));
        break;
      case kMemoize:
        remember(memo_.size());
        break;
      case kGet:
        recall(take_number(1));
        break;
      case kLongGet:
        recall(take_number(4));
        break;
      default:
        return false;
    }
    return true;
  }

  Error malformed(std::string_view fault) const {
    return Error("its pickle is malformed, with {} at byte {}.", fault, all_.size() - rest_.size());
  }

  std::string_view take(std::uint64_t bytes) {
    if (bytes > rest_.size()) throw Error("its pickle is cut short after {} bytes.", all_.size());
    return std::exchange(rest_, rest_.substr(bytes)).substr(0, bytes);
  }

  std::string_view take_line() {
    const std::string_view line = take(rest_.find('\n'));
    take(1);
    return line;
  }

  static std::uint64_t little_endian(std::string_view bytes, std::uint64_t above) {
    for (std::size_t index = bytes.size(); index-- > 0;) {
      above = above << 8U | static_cast<unsigned char>(bytes[index]);
    }
    return above;
  }

  std::uint64_t take_number(std::size_t bytes) { return little_endian(take(bytes), 0); }

  void push(Node node) {
    stack_.push_back(static_cast<Id>(graph_.nodes.size()));
    graph_.nodes.push_back(std::move(node));
  }

  void push_integer(std::uint64_t bits) {
    push({.kind = Node::kInteger, .integer = static_cast<std::int64_t>(bits)});
  }

  void push_signed(std::string_view bytes) {
    if (bytes.size() > 8) {
      stack_.push_back(0);  // Too large to be a size.
      return;
    }
    const bool is_negative = !bytes.empty() && static_cast<unsigned char>(bytes.back()) >= 0x80;
    push_integer(little_endian(bytes, is_negative ? ~std::uint64_t{0} : 0));
  }

  std::vector<Id> pop(std::size_t count) {
    if (count > stack_.size()) throw malformed("too few values");
    std::vector<Id> popped(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  Id pop() { return pop(1)[0]; }

  std::vector<Id> pop_to_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) {
      throw malformed("a list that has no start");
    }
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }

  Node& changeable_top() {
    if (stack_.empty() || stack_.back() == 0) throw malformed("nothing to add to");
    return graph_.nodes[stack_.back()];
  }

  void extend(const std::vector<Id>& more) {
    std::ranges::copy(more, std::back_inserter(changeable_top().items));
  }

  void remember(std::uint64_t place) {
    if (stack_.empty()) throw malformed("too few values");
    memo_[place] = stack_.back();
  }

  void recall(std::uint64_t place) {
    const auto found = memo_.find(place);
    if (found == memo_.end()) throw malformed("a reference to nothing");
    stack_.push_back(found->second);
  }

  std::string_view all_;
  std::string_view rest_;
  Graph graph_;
  std::vector<Id> stack_;
  std::vector<std::size_t> marks_;
  std::unordered_map<std::uint64_t, Id> memo_;
};

}  // namespace

Graph parse(std::string_view bytes) { return Machine(bytes).run(); }

}  // namespace ddplaunch::pickle
