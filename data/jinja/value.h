#pragma once

#include <memory_resource>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "data/jinja/limits.h"
#include "data/jinja/refusal.h"
#include "data/jinja/trace.h"

namespace zrun::jinja {

// Python's types, kept apart wherever a template could tell them apart.
enum class Kind : uint8_t {
  undefined,
  none,
  boolean,
  integer,
  real,
  string,
  markup,  // A string marked safe, which HTML-escapes whatever is added to it.
  list,
  tuple,
  range,
  dict,
  view,       // From keys(), values() or items().
  generator,  // From filters such as map. It is always true, has no length, and can be read once.
  name_space,
  macro,
  function,
  method,  // A method that has been looked up but not called.
  loop,
};

struct Attribute;
struct Builtin;
struct Generator;
struct Loop;
struct Statement;

// It owns nothing: what it points to lies in the template, the variables or the Workspace, which all outlive
// the render. So copies are free, and neither cycles nor deep nesting matter when a render ends.
struct Value {
  Kind kind = Kind::undefined;
  uint32_t size = 0;  // In bytes or items.
  union {
    const char* bytes = nullptr;  // Valid UTF-8. For an undefined value or a method, its name.
    int64_t integer;              // Also a boolean.
    double real;
    const Value* items;  // A dict has its keys and then its values, a range its start and its step.
    Generator* generator;
    Attribute* attributes;  // A namespace's list, which starts with a placeholder.
    const Statement* macro;
    const Builtin* function;
    Loop* loop;
  };

  bool is(Kind other) const { return kind == other; }
  bool is_integral() const { return is(Kind::integer) || is(Kind::boolean); }
  bool is_number() const { return is_integral() || is(Kind::real); }
  bool is_text() const { return is(Kind::string) || is(Kind::markup); }
  bool is_array() const { return is(Kind::list) || is(Kind::tuple); }
  std::string_view text() const { return {bytes, size}; }
  std::span<const Value> span() const { return {items, size}; }
  std::span<const Value> dict_values() const { return {items + size, size}; }
};

using Values = std::span<const Value>;

struct Attribute {
  std::string_view name;
  Value value;
  Attribute* next = nullptr;
};

struct Generator {
  Values items;
  bool was_read = false;
};

Value text_value(std::string_view text, Kind kind = Kind::string);
inline Value undefined_value(std::string_view name = "") { return text_value(name, Kind::undefined); }
inline Value none_value() { return {.kind = Kind::none}; }
inline Value boolean_value(bool truth) { return {.kind = Kind::boolean, .integer = truth ? 1 : 0}; }
inline Value integer_value(int64_t integer) { return {.kind = Kind::integer, .integer = integer}; }
Value real_value(double real);  // Refuses what is not finite.
Value items_value(Kind kind, Values items);

std::string describe_kind(const Value& value);  // "a list"
[[noreturn]] void refuse_kind(const Value& value, std::string_view wanted);
std::string_view as_string(const Value& value);
int64_t as_integer(const Value& value);
bool is_true(const Value& value);

// The memory and the budget of one render. Work is paid for in steps, each about the cost of one operator.
class Workspace {
 public:
  // Raises the budget for one value of the variables.
  void allow_for(size_t text_bytes);

  void spend(size_t steps) {
    steps_ += static_cast<int64_t>(steps);
    if (steps_ > max_steps_) refuse_steps();
  }
  void scan(size_t bytes) { spend(1 + bytes / 8); }
  void spend_bytes(size_t bytes);

  Descent enter_value() { return {value_depth_, max_value_depth, "values"}; }

  template <class Object>
  Object* create() {
    return new (allocate(sizeof(Object))) Object();
  }
  std::span<Value> create_items(size_t count);
  Value keep(std::string_view text, Kind kind = Kind::string);
  Value keep(Kind kind, Values items);
  Value keep_generator(Values items);

  // Joins two strings, lists or tuples. Appending to a result repeatedly takes linear time and memory.
  Value concatenate(const Value& left, const Value& right);

  // `text` must be a string of the variables.
  void trace(std::string_view text) { traced_.add(text.begin(), {{0, std::ssize(text)}, text}); }

 private:
  friend class Writer;

  void trace_copy(std::string_view text, const char* copy);
  [[noreturn]] void refuse_steps() const;
  char* allocate(size_t bytes);
  const char* append(std::string_view left, std::string_view right);

  int64_t steps_ = 0;
  int64_t max_steps_ = step_allowance.base;
  int64_t bytes_ = 0;
  int64_t max_bytes_ = byte_allowance.base;
  int value_depth_ = 0;
  std::pmr::monotonic_buffer_resource memory_{16 * kibi};
  std::unordered_map<const char*, std::span<char>> room_after_;  // By the end of a long concatenation.
  PieceIndex traced_;
  PieceIndex marked_;
};

// Builds text, and charges it to the render's budget as it grows.
class Writer {
 public:
  explicit Writer(Workspace& work) : work_(work) {}

  void add(std::string_view text);
  // Adds what stands for `original`, such as its escape, and traces it to the same source.
  void add_in_place_of(std::string_view original, std::string_view text);
  // Marks what has been added since size() was `begin`.
  void mark_from(int64_t begin);

  int64_t size() const { return std::ssize(written_.text); }
  Workspace& work() const { return work_; }
  Value keep(Kind kind = Kind::string) const;
  Rendering release() { return std::move(written_); }

 private:
  Workspace& work_;
  Rendering written_;
};

}  // namespace zrun::jinja
