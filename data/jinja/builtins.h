#pragma once

#include <array>

#include "data/jinja/value.h"

// Filters, tests, methods and global functions.
namespace zrun::jinja {

struct Arguments {
  Values positional;
  Values keywords;  // Strings.
  Values named;     // One for each keyword.
};

struct Call {
  Workspace& work;
  Value subject;  // The value that is filtered or tested, or whose method is called.
  const Arguments& arguments;
  std::array<const Value*, 4> bound{};  // In the order of the parameters.

  // For a required parameter.
  const Value& at(size_t index) const { return *bound.at(index); }

  Value get(size_t index, const Value& fallback = none_value()) const {
    return bound.at(index) != nullptr ? at(index) : fallback;
  }
  bool flag(size_t index) const { return is_true(get(index)); }
};

struct Builtin {
  std::string_view name;
  Value (*run)(const Call&);
  std::array<std::string_view, 4> parameters;  // One named "_" takes no keyword. After "*", nothing is bound.
  size_t required = 0;
};

Value call_builtin(Workspace& work, const Builtin& builtin, const Value& subject, const Arguments& arguments);

// These return null for a name that zrun lacks.
const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name);
const Builtin* find_filter(std::string_view name);
const Builtin* find_test(std::string_view name);
const Builtin* find_function(std::string_view name);
const Builtin* find_method(Kind kind, std::string_view name);

// Whether Python has such a member, even if zrun cannot call it.
bool is_python_member(Kind kind, std::string_view name);
bool is_mutating_method(Kind kind, std::string_view name);

}  // namespace zrun::jinja
