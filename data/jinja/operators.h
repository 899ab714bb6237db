#pragma once

#include "data/jinja/value.h"

// Python's operators and protocols, as Jinja's sandbox offers them.
namespace zrun::jinja {

enum class Operator {
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  modulo,
  power,
  join,
  equal,
  unequal,
  less,
  at_most,
  greater,
  at_least,
  in,
  not_in
};

// Applies an arithmetic operator, from Operator::add to Operator::join (~).
Value calculate(Workspace& work, Operator operation, const Value& left, const Value& right);

// Applies a comparison, from Operator::equal to Operator::not_in.
bool relation_holds(Workspace& work, Operator relation, const Value& left, const Value& right);

Value apply_sign(const Value& number, bool negates);
bool are_equal(Workspace& work, const Value& left, const Value& right);

// The indices of a stable sort.
std::vector<size_t> sorted_order(Workspace& work, Values keys, bool descending);

bool is_iterable(const Value& value);
size_t length_of(Workspace& work, const Value& value);

// The values that iterating yields. This exhausts a generator.
Values elements_of(Workspace& work, const Value& value);

// `sequence` must be a list, a tuple or a range.
Value element_at(const Value& sequence, size_t index);

void require_hashable(Workspace& work, const Value& key);
const Value* find_entry(Workspace& work, const Value& dict, const Value& key);

// `entries` alternates keys and values. A repeated key keeps its first position and its last value.
Value make_dict(Workspace& work, Values entries);

// A (key, value) tuple for each entry.
Values pairs_of(Workspace& work, const Value& dict);

// object.name prefers a method to an entry, and object[key] an entry to a method.
Value get_attribute(Workspace& work, const Value& object, std::string_view name);
Value get_item(Workspace& work, const Value& object, const Value& key);
Value get_slice(Workspace& work, const Value& object, const Value& start, const Value& stop,
                const Value& step);
void set_attribute(Workspace& work, const Value& name_space, std::string_view name, const Value& value);

}  // namespace zrun::jinja
