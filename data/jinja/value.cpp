#include "data/jinja/value.h"

#include <array>
#include <cmath>
#include <memory>

#include "core/text.h"

namespace zrun::jinja {
namespace {

uint32_t checked_size(size_t size) {
  if (size > gibi) refuse("a value is larger than {}; shorten the conversation", format_bytes(gibi));
  return static_cast<uint32_t>(size);
}

int64_t raised(int64_t limit, const Allowance& allowance, size_t text_bytes) {
  return std::min(limit + allowance.per_value + allowance.per_text_byte * checked_size(text_bytes),
                  allowance.most);
}

std::string_view bytes_of(const Value& value) {
  if (value.is_text()) return value.text();
  return {reinterpret_cast<const char*>(value.items), value.size * sizeof(Value)};
}

}  // namespace

Value text_value(std::string_view text, Kind kind) {
  const char* const start = text.data();
  return {.kind = kind, .size = checked_size(text.size()), .bytes = start};
}

Value real_value(double real) {
  if (!std::isfinite(real)) refuse_lacking("a number that is not finite");
  return {.kind = Kind::real, .real = real};
}

Value items_value(Kind kind, Values items) {
  return {.kind = kind, .size = checked_size(items.size()), .items = items.data()};
}

std::string describe_kind(const Value& value) {
  if (value.is(Kind::undefined) && value.size > 0) return "the undefined " + in_quotes(value.text());
  if (value.is(Kind::method)) return "the method " + in_quotes(value.text());
  static constexpr std::array names = {
      "an undefined value",   "none",        "a boolean", "an integer", "a float",  "a string",
      "a string marked safe", "a list",      "a tuple",   "a range",    "a dict",   "a view of a dict",
      "a generator",          "a namespace", "a macro",   "a function", "a method", "a loop"};
  return names.at(static_cast<size_t>(value.kind));
}

void refuse_kind(const Value& value, std::string_view wanted) {
  if (value.is(Kind::markup)) refuse_lacking("this use of a string marked safe");
  refuse_misuse(fmt::format("expected {} but found {}", wanted, describe_kind(value)));
}

std::string_view as_string(const Value& value) {
  if (!value.is(Kind::string)) refuse_kind(value, "a string");
  return value.text();
}

int64_t as_integer(const Value& value) {
  if (!value.is_integral()) refuse_kind(value, "an integer");
  return value.integer;
}

bool is_true(const Value& value) {
  switch (value.kind) {
    case Kind::undefined:
    case Kind::none: return false;
    case Kind::boolean:
    case Kind::integer: return value.integer != 0;
    case Kind::real: return value.real != 0;
    case Kind::string:
    case Kind::markup:
    case Kind::list:
    case Kind::tuple:
    case Kind::range:
    case Kind::dict:
    case Kind::view: return value.size > 0;
    default: return true;
  }
}

void Workspace::allow_for(size_t text_bytes) {
  max_steps_ = raised(max_steps_, step_allowance, text_bytes);
  max_bytes_ = raised(max_bytes_, byte_allowance, text_bytes);
}

void Workspace::refuse_steps() const {
  refuse("rendering takes more than {} steps; simplify the template or shorten the conversation",
         format_count(max_steps_));
}

void Workspace::spend_bytes(size_t bytes) {
  if (std::cmp_greater(bytes, max_bytes_ - bytes_)) {
    refuse("rendering makes more than {} of values; simplify the template or shorten the conversation",
           format_bytes(max_bytes_));
  }
  bytes_ += static_cast<int64_t>(bytes);
  spend(1);
}

char* Workspace::allocate(size_t bytes) {
  bytes = round_up(static_cast<int64_t>(bytes), alignof(Value));
  spend_bytes(bytes);
  return static_cast<char*>(memory_.allocate(bytes, alignof(Value)));
}

std::span<Value> Workspace::create_items(size_t count) {
  auto* const items = reinterpret_cast<Value*>(allocate(checked_size(count) * sizeof(Value)));
  std::uninitialized_default_construct_n(items, count);
  return {items, count};
}

Value Workspace::keep(std::string_view text, Kind kind) {
  char* const copy = allocate(text.size());
  text.copy(copy, text.size());
  return text_value({copy, text.size()}, kind);
}

Value Workspace::keep(Kind kind, Values items) {
  const std::span<Value> copy = create_items(items.size());
  std::ranges::copy(items, copy.begin());
  return items_value(kind, copy);
}

Value Workspace::keep_generator(Values items) {
  auto* const generator = create<Generator>();
  generator->items = keep(Kind::list, items).span();
  return {.kind = Kind::generator, .generator = generator};
}

void Workspace::trace_copy(std::string_view text, const char* copy) {
  for (PieceIndex* index : {&traced_, &marked_}) {
    std::vector<Piece> pieces;
    index->append_pieces(text, 0, pieces);
    spend(pieces.size());
    for (const Piece& piece : pieces) index->add(copy, piece);
  }
}

// Other values that share the bytes of `left` keep their own sizes, so they never see what is put behind it.
const char* Workspace::append(std::string_view left, std::string_view right) {
  constexpr size_t long_bytes = 256;
  const size_t size = left.size() + right.size();
  const char* start = left.data();
  std::span<char> room;
  const auto found =
      left.size() >= long_bytes ? room_after_.find(left.data() + left.size()) : room_after_.end();
  if (found != room_after_.end() && found->second.size() > right.size()) {
    room = found->second;
    room_after_.erase(found);
  } else {
    const size_t capacity = size < long_bytes ? size : size + size / 2;
    char* const copy = allocate(capacity);
    left.copy(copy, left.size());
    trace_copy(left, copy);
    start = copy;
    room = {copy + left.size(), capacity - left.size()};
  }
  right.copy(room.data(), right.size());
  trace_copy(right, room.data());
  if (size >= long_bytes) room_after_[start + size] = room.subspan(right.size());
  return start;
}

Value Workspace::concatenate(const Value& left, const Value& right) {
  if (right.size == 0) return left;
  const size_t size = size_t{left.size} + right.size;
  const char* const start = append(bytes_of(left), bytes_of(right));
  if (left.is_text()) return text_value({start, size}, left.kind);
  return items_value(left.kind, {reinterpret_cast<const Value*>(start), size});
}

void Writer::add(std::string_view text) {
  work_.spend_bytes(text.size());
  const size_t earlier_pieces = written_.pieces.size() + written_.marked.size();
  work_.traced_.append_pieces(text, size(), written_.pieces);
  work_.marked_.append_pieces(text, size(), written_.marked);
  work_.spend(written_.pieces.size() + written_.marked.size() - earlier_pieces);
  written_.text += text;
}

void Writer::add_in_place_of(std::string_view original, std::string_view text) {
  std::vector<Piece> found;
  work_.traced_.append_pieces(original, 0, found);
  if (found.empty()) return add(text);
  work_.spend_bytes(text.size());
  append_piece(written_.pieces, {{size(), size() + std::ssize(text)}, found[0].source});
  written_.text += text;
}

void Writer::mark_from(int64_t begin) {
  std::vector<Piece>& marked = written_.marked;
  while (!marked.empty() && marked.back().bytes.begin >= begin) marked.pop_back();
  if (!marked.empty()) marked.back().bytes.end = std::min(marked.back().bytes.end, begin);
  if (size() > begin) marked.push_back({{begin, size()}, {}});
}

Value Writer::keep(Kind kind) const {
  const Value kept = work_.keep(written_.text, kind);
  for (const Piece& piece : written_.pieces) work_.traced_.add(kept.bytes, piece);
  for (const Piece& piece : written_.marked) work_.marked_.add(kept.bytes, piece);
  return kept;
}

}  // namespace zrun::jinja
