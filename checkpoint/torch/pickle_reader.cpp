#include "checkpoint/torch/pickle_reader.h"

#include <cstring>

#include "checkpoint/torch/damage.h"
#include "checkpoint/torch/pickle_format.h"

namespace zrun {
namespace {

using Kind = PickleValue::Kind;
using Items = std::vector<const PickleValue*>;

constexpr uint64_t newest_protocol = 5;

const PickleValue nothing;

// Pickle's stack machine, with every operation that would run code replaced by a note of it.
class Machine {
 public:
  Machine(std::string_view bytes, const Path& path, std::deque<PickleValue>& values)
      : bytes_(bytes), path_(path), values_(values) {}

  const PickleValue* run() {
    require_within(std::ssize(bytes_), max_pickle_bytes, "bytes");
    for (int64_t operations = 1;; ++operations) {
      require_within(operations, max_pickle_operations, "operations");
      const auto opcode = static_cast<Opcode>(number(1));
      execute(opcode);
      if (opcode == Opcode::stop) return pop();
    }
  }

  int64_t position() const { return static_cast<int64_t>(position_); }

 private:
  void execute(Opcode opcode) {
    switch (opcode) {
      case Opcode::protocol: return require(number(1) <= newest_protocol, "a protocol newer than 5");
      case Opcode::stop: return;
      case Opcode::frame: take(8); return;
      case Opcode::mark: return marks_.push_back(stack_.size());
      case Opcode::pop: return discard();
      case Opcode::pop_mark: pop_to_mark(); return;
      case Opcode::duplicate: return stack_.push_back(top());

      case Opcode::put_line: return put(index_line());
      case Opcode::put1: return put(number(1));
      case Opcode::put4: return put(number(4));
      case Opcode::memoize: return put(memo_.size());
      case Opcode::get_line: return get(index_line());
      case Opcode::get1: return get(number(1));
      case Opcode::get4: return get(number(4));

      case Opcode::none: return push({});
      case Opcode::new_true: return push_integer(1);
      case Opcode::new_false: return push_integer(0);
      case Opcode::int_line: return push_integer(parse_number<int64_t>(line()));
      case Opcode::long_line: return push_decimal_long(line());
      case Opcode::uint1: return push_integer(number(1));
      case Opcode::uint2: return push_integer(number(2));
      case Opcode::int4: return push_signed(take(4));
      case Opcode::long1: return push_signed(take(number(1)));
      case Opcode::long4: return push_signed(take(number(4)));
      case Opcode::float_line: return push_real(parse_number<double>(line()));
      case Opcode::float8: return push_real(std::bit_cast<double>(__builtin_bswap64(number(8))));

      case Opcode::text_line: return push_unless_escaped(line());
      case Opcode::string1:
      case Opcode::text1: return push_text(take(number(1)));
      case Opcode::string4:
      case Opcode::text4: return push_text(take(number(4)));
      case Opcode::text8: return push_text(take(number(8)));

      case Opcode::string_line:
      case Opcode::persistent_line: return push_opaque(line());
      case Opcode::bytes1: return push_opaque(take(number(1)));
      case Opcode::bytes4: return push_opaque(take(number(4)));
      case Opcode::bytes8:
      case Opcode::byte_array8: return push_opaque(take(number(8)));
      case Opcode::extension1: return push_opaque(take(1));
      case Opcode::extension2: return push_opaque(take(2));
      case Opcode::extension4: return push_opaque(take(4));
      case Opcode::next_buffer: return push_opaque({});
      case Opcode::readonly_buffer: top(); return;

      case Opcode::empty_tuple:
      case Opcode::empty_list:
      case Opcode::empty_set: return push({.kind = Kind::sequence});
      case Opcode::single: return push({.kind = Kind::sequence, .items = pop_last(1)});
      case Opcode::pair: return push({.kind = Kind::sequence, .items = pop_last(2)});
      case Opcode::triple: return push({.kind = Kind::sequence, .items = pop_last(3)});
      case Opcode::tuple:
      case Opcode::list:
      case Opcode::frozen_set: return push({.kind = Kind::sequence, .items = pop_to_mark()});
      case Opcode::append: return fill(Kind::sequence, pop_last(1));
      case Opcode::appends:
      case Opcode::add_items: return fill(Kind::sequence, pop_to_mark());

      case Opcode::empty_dict: return push({.kind = Kind::dict});
      case Opcode::dict: return push({.kind = Kind::dict, .items = pop_pairs()});
      case Opcode::set_item: return fill(Kind::dict, pop_last(2));
      case Opcode::set_items: return fill(Kind::dict, pop_pairs());

      case Opcode::global: return push_global_lines();
      case Opcode::stack_global: return push({.kind = Kind::global, .items = pop_last(2)});
      case Opcode::reduce:
      case Opcode::new_object: return push_call(pop_last(2));
      case Opcode::new_object_with_keywords: return push_call(pop_last(3));
      case Opcode::instance:
        line();
        line();
        [[fallthrough]];
      case Opcode::object: pop_to_mark(); return push_call({&nothing, &nothing});
      case Opcode::build:
        pop();
        top();
        return;  // No object's attributes are of any use here.
      case Opcode::persistent: return push({.kind = Kind::persistent, .arguments = pop()});
    }
    require(false, "an unknown opcode");
  }

  void require(bool holds, std::string_view problem) const {
    if (!holds) reject(path_, fmt::format("is damaged: its pickle has {} at byte {}", problem, position_));
  }

  void require_within(int64_t count, int64_t limit, std::string_view things) const {
    if (count <= limit) return;
    throw InputError("the pickle in {} has more than {} {}; save large values as tensors, or in another file",
                     printable_line(path_.string()), format_count(limit), things);
  }

  std::string_view take(uint64_t count) {
    require(count <= bytes_.size() - position_, "an early end");
    position_ += count;
    return bytes_.substr(position_ - count, count);
  }

  uint64_t number(size_t width) {
    uint64_t value = 0;
    std::memcpy(&value, take(width).data(), width);
    return value;
  }

  std::string_view line() {
    const std::string_view text = take(bytes_.substr(position_).find('\n'));
    take(1);
    return text;
  }

  uint64_t index_line() { return parse_number<uint64_t>(line()).value_or(UINT64_MAX); }

  size_t above_mark() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }

  PickleValue* top() const {
    require(above_mark() > 0, "a missing operand");
    return stack_.back();
  }

  const PickleValue* pop() {
    const PickleValue* value = top();
    stack_.pop_back();
    return value;
  }

  Items pop_last(size_t count) {
    require(count <= above_mark(), "a missing operand");
    Items items(stack_.end() - static_cast<int64_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  Items pop_to_mark() {
    require(!marks_.empty(), "a missing mark");
    Items items = pop_last(above_mark());
    marks_.pop_back();
    return items;
  }

  Items pop_pairs() {
    require(above_mark() % 2 == 0, "a key without a value");
    return pop_to_mark();
  }

  // With nothing above the last mark, it is the mark that goes.
  void discard() {
    if (above_mark() == 0) {
      pop_to_mark();
    } else {
      pop();
    }
  }

  // Picklers count up from zero, so an index beyond the bytes so far could only waste memory.
  void put(uint64_t index) {
    require(index <= std::min<uint64_t>(position_, max_pickle_operations), "a memo index out of range");
    if (index >= memo_.size()) memo_.resize(index + 1);
    memo_[index] = top();
  }

  void get(uint64_t index) {
    require(index < memo_.size() && memo_[index] != nullptr, "a reference to nothing");
    stack_.push_back(memo_[index]);
  }

  void fill(Kind kind, const Items& items) {
    PickleValue& target = *top();
    require(target.kind == kind || target.kind == Kind::call, "items for a value that takes none");
    target.items.insert(target.items.end(), items.begin(), items.end());
  }

  void push(PickleValue value) {
    require_within(std::ssize(values_) + 1, max_pickle_values, "values");
    stack_.push_back(&values_.emplace_back(std::move(value)));
  }

  void push_opaque(std::string_view bytes) { push({.kind = Kind::opaque, .text = bytes}); }
  void push_text(std::string_view text) { push({.kind = Kind::text, .text = text}); }

  void push_unless_escaped(std::string_view text) {
    const bool plain = std::ranges::all_of(text, [](unsigned char c) { return c != '\\' && c < 0x80; });
    push({.kind = plain ? Kind::text : Kind::opaque, .text = text});
  }

  void push_integer(std::optional<int64_t> value) {
    push({.kind = value ? Kind::integer : Kind::opaque, .integer = value.value_or(0)});
  }

  void push_real(std::optional<double> value) {
    push({.kind = value ? Kind::real : Kind::opaque, .real = value.value_or(0)});
  }

  void push_decimal_long(std::string_view digits) {
    if (digits.ends_with('L')) digits.remove_suffix(1);
    push_integer(parse_number<int64_t>(digits));
  }

  void push_signed(std::string_view bytes) {
    if (bytes.size() > sizeof(int64_t)) return push_opaque(bytes);
    int64_t value = !bytes.empty() && static_cast<unsigned char>(bytes.back()) >= 0x80 ? -1 : 0;
    std::memcpy(&value, bytes.data(), bytes.size());
    push_integer(value);
  }

  void push_global_lines() {
    push_text(line());
    push_text(line());
    push({.kind = Kind::global, .items = pop_last(2)});
  }

  void push_call(const Items& operands) {
    push({.kind = Kind::call, .callee = operands[0], .arguments = operands[1]});
  }

  std::string_view bytes_;
  const Path& path_;
  std::deque<PickleValue>& values_;
  size_t position_ = 0;
  std::vector<PickleValue*> stack_;
  std::vector<size_t> marks_;
  std::vector<PickleValue*> memo_;
};

}  // namespace

bool PickleValue::is_global(std::string_view module, std::string_view name) const {
  return kind == Kind::global && items[0]->text == module && items[1]->text == name;
}

std::optional<double> PickleValue::number() const {
  if (kind == Kind::integer) return static_cast<double>(integer);
  return kind == Kind::real ? std::optional(real) : std::nullopt;
}

const PickleValue& PickleValue::at(int64_t index) const {
  return index >= 0 && index < size() ? *items[index] : nothing;
}

const PickleValue& PickleValue::operator[](std::string_view key) const {
  for (const auto& [name, value] : entries() | std::views::reverse) {
    if (name.kind == Kind::text && name.text == key) return value;
  }
  return nothing;
}

const PickleValue& PickleValue::arguments_of(std::string_view module, std::string_view name) const {
  return kind == Kind::call && callee->is_global(module, name) ? *arguments : nothing;
}

Pickle::Pickle(std::string bytes, const Path& path) : bytes_(std::move(bytes)) {
  Machine machine(bytes_, path, values_);
  root_ = machine.run();
  size_bytes_ = machine.position();
}

}  // namespace zrun
