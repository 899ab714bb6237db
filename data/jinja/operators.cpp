#include "data/jinja/operators.h"

#include <array>
#include <numeric>
#include <optional>

#include "core/text.h"
#include "data/jinja/builtins.h"
#include "data/jinja/printing.h"
#include "data/jinja/python_text.h"

namespace zrun::jinja {
namespace {

[[noreturn]] void refuse_overflow() { refuse_lacking("an integer beyond 64 bits"); }

[[noreturn]] void refuse_operands(std::string_view verb, const Value& left, const Value& right) {
  refuse_misuse(fmt::format("cannot {} {} and {}", verb, describe_kind(left), describe_kind(right)));
}

int64_t raise_to(int64_t base, int64_t exponent) {
  // Jinja's answer for a negative base depends on whether the exponent is a constant.
  if (base < 0 || exponent < 0) refuse_lacking("** with a negative number");
  if (base <= 1) return exponent == 0 ? 1 : base;
  int64_t power = 1;
  for (; exponent > 0; --exponent) {
    if (__builtin_mul_overflow(power, base, &power)) refuse_overflow();
  }
  return power;
}

int64_t calculate_integers(Operator operation, int64_t left, int64_t right) {
  if (operation == Operator::power) return raise_to(left, right);
  if (operation == Operator::floor_divide || operation == Operator::modulo) {
    if (left == INT64_MIN && right == -1) refuse_overflow();
    const int64_t remainder = left % right;
    const bool rounded_up = remainder != 0 && (remainder < 0) != (right < 0);
    if (operation == Operator::modulo) return rounded_up ? remainder + right : remainder;
    return left / right - (rounded_up ? 1 : 0);
  }
  int64_t result = 0;
  const bool overflows = operation == Operator::add        ? __builtin_add_overflow(left, right, &result)
                         : operation == Operator::subtract ? __builtin_sub_overflow(left, right, &result)
                                                           : __builtin_mul_overflow(left, right, &result);
  if (overflows) refuse_overflow();
  return result;
}

double exact_real(const Value& number) {
  constexpr int64_t largest_exact = int64_t{1} << 53;
  if (number.is(Kind::real)) return number.real;
  if (number.integer > largest_exact || number.integer < -largest_exact) {
    refuse_lacking("an integer beyond 53 bits as a float");
  }
  return static_cast<double>(number.integer);
}

Value calculate_numbers(Operator operation, const Value& left, const Value& right) {
  const bool divides =
      operation == Operator::divide || operation == Operator::floor_divide || operation == Operator::modulo;
  if (divides && !is_true(right)) refuse_misuse("division by zero");
  if (left.is_integral() && right.is_integral() && operation != Operator::divide) {
    return integer_value(calculate_integers(operation, left.integer, right.integer));
  }
  switch (operation) {
    case Operator::add: return real_value(exact_real(left) + exact_real(right));
    case Operator::subtract: return real_value(exact_real(left) - exact_real(right));
    case Operator::multiply: return real_value(exact_real(left) * exact_real(right));
    case Operator::divide: return real_value(exact_real(left) / exact_real(right));
    default: refuse_lacking("//, % or ** with a float");
  }
}

Value repeat_sequence(Workspace& work, const Value& sequence, int64_t times) {
  if (sequence.size == 0) return sequence;
  if (sequence.is_text()) {
    Writer out(work);
    for (; times > 0; --times) out.add(sequence.text());
    return out.keep(sequence.kind);
  }
  const std::span<Value> items = work.create_items(std::clamp<int64_t>(times, 0, gibi) * sequence.size);
  for (size_t index = 0; index < items.size(); ++index) items[index] = sequence.items[index % sequence.size];
  return items_value(sequence.kind, items);
}

// A three-way comparison: returns a negative number, zero or a positive number.
int order_numbers(const Value& left, const Value& right) {
  if (left.is_integral() && right.is_integral()) {
    return left.integer < right.integer ? -1 : left.integer > right.integer;
  }
  const double first = exact_real(left);
  const double second = exact_real(right);
  return first < second ? -1 : first > second;
}

int order_values(Workspace& work, const Value& left, const Value& right) {
  work.spend(1);
  if (left.is_number() && right.is_number()) return order_numbers(left, right);
  const size_t shared = std::min(left.size, right.size);
  if (left.is_text() && right.is_text()) {
    work.scan(shared);
    return left.text().compare(right.text());  // UTF-8 sorts as its code points do.
  }
  if (!left.is_array() || left.kind != right.kind) refuse_operands("order", left, right);
  const Descent descent = work.enter_value();
  for (size_t index = 0; index < shared; ++index) {
    if (!are_equal(work, left.items[index], right.items[index])) {
      return order_values(work, left.items[index], right.items[index]);
    }
  }
  return order_numbers(integer_value(left.size), integer_value(right.size));
}

bool have_equal_members(Workspace& work, const Value& left, const Value& right) {
  if (left.size != right.size) return false;
  const Descent descent = work.enter_value();
  const bool is_dict = left.is(Kind::dict);
  const Values members = is_dict ? left.dict_values() : left.span();
  for (size_t index = 0; index < left.size; ++index) {
    const Value* const other = is_dict ? find_entry(work, right, left.items[index]) : &right.items[index];
    if (other == nullptr || !are_equal(work, members[index], *other)) return false;
  }
  return true;
}

// Returns values.size() if none is equal.
size_t index_among(Workspace& work, Values values, const Value& wanted) {
  size_t index = 0;
  while (index < values.size() && !are_equal(work, values[index], wanted)) ++index;
  return index;
}

bool is_member(Workspace& work, const Value& member, const Value& container) {
  if (container.is_text()) {
    if (!member.is_text()) refuse_kind(member, "a string to look for in a string");
    return find_text(work, container.text(), member.text()) != std::string_view::npos;
  }
  if (container.is(Kind::dict) || container.is(Kind::view)) require_hashable(work, member);
  const Values elements = elements_of(work, container);
  return index_among(work, elements, member) < elements.size();
}

Attribute* find_attribute(Workspace& work, const Value& name_space, std::string_view name) {
  for (Attribute* attribute = name_space.attributes->next; attribute != nullptr;
       attribute = attribute->next) {
    work.scan(name.size());
    if (attribute->name == name) return attribute;
  }
  return nullptr;
}

// What Python's getattr finds, after the sandbox has hidden what would change a value.
std::optional<Value> python_attribute(Workspace& work, const Value& object, std::string_view name) {
  const auto refuse_name = [&] {
    refuse_lacking(fmt::format("the attribute {} of {}", in_quotes(name), describe_kind(object)));
  };
  if (name.starts_with("__")) refuse_name();
  switch (object.kind) {
    case Kind::undefined: refuse_kind(object, "a value with the attribute " + in_quotes(name));
    case Kind::none:
    case Kind::method: break;
    case Kind::boolean:
    case Kind::integer:
    case Kind::real:
      if (is_python_member(object.kind, name)) refuse_name();
      break;
    case Kind::string:
    case Kind::list:
    case Kind::tuple:
    case Kind::dict:
      if (is_mutating_method(object.kind, name)) return undefined_value(name);
      if (is_python_member(object.kind, name)) return text_value(name, Kind::method);
      break;
    case Kind::name_space:
      if (name.starts_with('_')) refuse_name();
      if (const Attribute* attribute = find_attribute(work, object, name)) return attribute->value;
      break;
    default: refuse_name();
  }
  return std::nullopt;
}

Value get_by_index(Workspace& work, const Value& sequence, int64_t index) {
  const auto length = static_cast<int64_t>(length_of(work, sequence));
  if (index < -length || index >= length) return undefined_value();
  if (index < 0) index += length;
  if (!sequence.is_text()) return element_at(sequence, index);
  const std::string_view text = as_string(sequence);
  return text_value(first_character(text.substr(character_offset(work, text, index))));
}

struct Stride {
  int64_t first;
  int64_t step;
  int64_t count;
};

Stride find_stride(int64_t length, const Value& start, const Value& stop, const Value& step) {
  const int64_t by = step.is(Kind::none) ? 1 : std::clamp(as_integer(step), -2 * gibi, 2 * gibi);
  if (by == 0) refuse_misuse("the step of a slice is zero");
  const int64_t lowest = by > 0 ? 0 : -1;
  const int64_t highest = lowest + length;
  const auto place = [&](const Value& bound, int64_t fallback) {
    if (bound.is(Kind::none)) return fallback;
    const int64_t index = as_integer(bound);
    return std::clamp(index < 0 ? index + length : index, lowest, highest);
  };
  const int64_t first = place(start, by > 0 ? lowest : highest);
  const int64_t end = place(stop, by > 0 ? highest : lowest);
  const int64_t distance = std::max<int64_t>(by > 0 ? end - first : first - end, 0);
  return {.first = first, .step = by, .count = ceil_div(distance, std::abs(by))};
}

}  // namespace

Value calculate(Workspace& work, Operator operation, const Value& left, const Value& right) {
  if (operation == Operator::join) {
    return work.concatenate(text_value(to_text(work, left)), text_value(to_text(work, right)));
  }
  if (left.is_number() && right.is_number()) return calculate_numbers(operation, left, right);
  const auto is_repeatable = [](const Value& value) { return value.is_text() || value.is_array(); };
  if (operation == Operator::add) {
    if (left.kind == right.kind && is_repeatable(left)) return work.concatenate(left, right);
    if (left.is_text() && right.is_text()) {
      return work.concatenate(escape_html(work, left), escape_html(work, right));
    }
    refuse_operands("add", left, right);
  }
  if (operation == Operator::multiply) {
    if (is_repeatable(left) && right.is_integral()) return repeat_sequence(work, left, right.integer);
    if (is_repeatable(right) && left.is_integral()) return repeat_sequence(work, right, left.integer);
  }
  if (operation == Operator::modulo && left.is_text()) refuse_lacking("formatting with %");
  refuse_operands("calculate with", left, right);
}

bool relation_holds(Workspace& work, Operator relation, const Value& left, const Value& right) {
  switch (relation) {
    case Operator::equal: return are_equal(work, left, right);
    case Operator::unequal: return !are_equal(work, left, right);
    case Operator::less: return order_values(work, left, right) < 0;
    case Operator::at_most: return order_values(work, left, right) <= 0;
    case Operator::greater: return order_values(work, left, right) > 0;
    case Operator::at_least: return order_values(work, left, right) >= 0;
    default: return is_member(work, left, right) == (relation == Operator::in);
  }
}

Value apply_sign(const Value& number, bool negates) {
  if (number.is(Kind::real)) return real_value(negates ? -number.real : number.real);
  if (!number.is_integral()) refuse_kind(number, "a number");
  return integer_value(calculate_integers(Operator::multiply, number.integer, negates ? -1 : 1));
}

bool are_equal(Workspace& work, const Value& left, const Value& right) {
  work.spend(1);
  if (left.is_text() && right.is_text()) {
    if (left.size != right.size) return false;
    work.scan(left.size);
    return left.text() == right.text();
  }
  if (left.is_number() && right.is_number()) return order_numbers(left, right) == 0;
  if (left.kind != right.kind) return false;
  switch (left.kind) {
    case Kind::undefined:
    case Kind::none: return true;
    case Kind::list:
    case Kind::tuple:
    case Kind::dict: return have_equal_members(work, left, right);
    case Kind::name_space: return left.attributes == right.attributes;
    default: refuse_lacking("comparing " + describe_kind(left));
  }
}

std::vector<size_t> sorted_order(Workspace& work, Values keys, bool descending) {
  std::vector<size_t> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](size_t left, size_t right) {
    return relation_holds(work, descending ? Operator::greater : Operator::less, keys[left], keys[right]);
  });
  return order;
}

bool is_iterable(const Value& value) {
  return value.is(Kind::undefined) || (value.kind >= Kind::string && value.kind <= Kind::generator);
}

size_t length_of(Workspace& work, const Value& value) {
  if (!is_iterable(value) || value.is(Kind::generator)) refuse_kind(value, "a value with a length");
  if (value.is(Kind::undefined)) return 0;
  return value.is_text() ? count_characters(work, value.text()) : value.size;
}

Values elements_of(Workspace& work, const Value& value) {
  switch (value.kind) {
    case Kind::undefined: return {};
    case Kind::list:
    case Kind::tuple:
    case Kind::dict:
    case Kind::view: return value.span();
    case Kind::generator:
      if (std::exchange(value.generator->was_read, true)) {
        refuse_lacking("reading a generator twice, without |list");
      }
      return value.generator->items;
    case Kind::range: {
      const std::span<Value> numbers = work.create_items(value.size);
      for (size_t index = 0; index < numbers.size(); ++index) numbers[index] = element_at(value, index);
      return numbers;
    }
    case Kind::string: {
      std::string_view rest = value.text();
      const std::span<Value> characters = work.create_items(count_characters(work, rest));
      for (Value& character : characters) {
        character = text_value(first_character(rest));
        rest.remove_prefix(character.size);
      }
      return characters;
    }
    default: refuse_kind(value, "a value to iterate over");
  }
}

Value element_at(const Value& sequence, size_t index) {
  if (!sequence.is(Kind::range)) return sequence.items[index];
  return integer_value(sequence.items[0].integer + sequence.items[1].integer * static_cast<int64_t>(index));
}

void require_hashable(Workspace& work, const Value& key) {
  work.spend(1);
  if (key.is(Kind::list) || key.is(Kind::dict) || key.is(Kind::view)) {
    refuse_kind(key, "a value that can be a key");
  }
  if (!key.is(Kind::tuple)) return;
  const Descent descent = work.enter_value();
  for (const Value& item : key.span()) require_hashable(work, item);
}

const Value* find_entry(Workspace& work, const Value& dict, const Value& key) {
  const size_t index = index_among(work, dict.span(), key);
  return index < dict.size ? &dict.dict_values()[index] : nullptr;
}

Value make_dict(Workspace& work, Values entries) {
  std::vector<Value> keys;
  std::vector<Value> values;
  for (size_t entry = 0; entry < entries.size(); entry += 2) {
    require_hashable(work, entries[entry]);
    const size_t index = index_among(work, keys, entries[entry]);
    if (index == keys.size()) {
      keys.push_back(entries[entry]);
      values.emplace_back();
    }
    values[index] = entries[entry + 1];
  }
  const std::span<Value> items = work.create_items(2 * keys.size());
  std::ranges::copy(values, std::ranges::copy(keys, items.begin()).out);
  return items_value(Kind::dict, items.first(keys.size()));
}

Values pairs_of(Workspace& work, const Value& dict) {
  if (!dict.is(Kind::dict)) refuse_kind(dict, "a dict");
  const std::span<Value> pairs = work.create_items(dict.size);
  for (size_t index = 0; index < pairs.size(); ++index) {
    pairs[index] = work.keep(Kind::tuple, std::array{dict.items[index], dict.dict_values()[index]});
  }
  return pairs;
}

Value get_attribute(Workspace& work, const Value& object, std::string_view name) {
  if (const std::optional<Value> attribute = python_attribute(work, object, name)) return *attribute;
  const Value* const entry = object.is(Kind::dict) ? find_entry(work, object, text_value(name)) : nullptr;
  return entry != nullptr ? *entry : undefined_value(name);
}

Value get_item(Workspace& work, const Value& object, const Value& key) {
  if (object.is(Kind::dict)) {
    if (const Value* entry = find_entry(work, object, key)) return *entry;
  }
  if (key.is_text()) return python_attribute(work, object, key.text()).value_or(undefined_value(key.text()));
  if (object.is(Kind::undefined)) refuse_kind(object, "a value with items");
  const bool is_indexed = object.is_text() || object.is_array() || object.is(Kind::range);
  return is_indexed && key.is_integral() ? get_by_index(work, object, key.integer) : undefined_value();
}

Value get_slice(Workspace& work, const Value& object, const Value& start, const Value& stop,
                const Value& step) {
  if (object.is(Kind::range)) refuse_lacking("a slice of a range");
  if (!object.is(Kind::string) && !object.is_array()) refuse_kind(object, "a string or a list to slice");
  const Stride stride = find_stride(static_cast<int64_t>(length_of(work, object)), start, stop, step);
  if (stride.step == 1) {
    if (object.is_array()) return items_value(object.kind, object.span().subspan(stride.first, stride.count));
    const std::string_view tail = object.text().substr(character_offset(work, object.text(), stride.first));
    return text_value(tail.substr(0, character_offset(work, tail, stride.count)));
  }
  const Values elements = elements_of(work, object);
  const std::span<Value> chosen = work.create_items(stride.count);
  for (int64_t index = 0; index < stride.count; ++index) {
    chosen[index] = elements[stride.first + index * stride.step];
  }
  if (object.is_array()) return items_value(object.kind, chosen);
  Writer out(work);
  for (const Value& character : chosen) out.add(character.text());
  return out.keep();
}

void set_attribute(Workspace& work, const Value& name_space, std::string_view name, const Value& value) {
  if (!name_space.is(Kind::name_space)) refuse_kind(name_space, "a namespace to assign to");
  Attribute* attribute = find_attribute(work, name_space, name);
  if (attribute == nullptr) {
    attribute = work.create<Attribute>();
    attribute->name = name;
    attribute->next = std::exchange(name_space.attributes->next, attribute);
  }
  attribute->value = value;
}

}  // namespace zrun::jinja
