#include <charconv>
#include <cmath>
#include <optional>

#include "core/text.h"
#include "data/jinja/builtins.h"
#include "data/jinja/operators.h"
#include "data/jinja/printing.h"
#include "data/jinja/python_text.h"

namespace zrun::jinja {
namespace {

// For filters that keep a string marked safe.
Value subject_as_text(const Call& call) {
  return call.subject.is_text() ? call.subject : text_value(to_text(call.work, call.subject));
}

template <Casing Wanted>
Value filter_change_case(const Call& call) {
  return change_case(call.work, as_string(subject_as_text(call)), Wanted);
}

Value filter_title(const Call& call) {
  Writer out(call.work);
  bool starts_word = true;
  const Value text = text_value(to_text(call.work, call.subject));
  for (const Value& character : elements_of(call.work, text)) {
    out.add(change_case(call.work, character.text(), starts_word ? Casing::upper : Casing::lower).text());
    starts_word = is_python_space(first_code_point(character.text()).value) ||
                  character.text().find_first_of("-({[<") == 0;
  }
  return out.keep();
}

Value filter_trim(const Call& call) {
  return text_value(strip_text(call.work, as_string(subject_as_text(call)), call.get(0), Ends::both));
}

Value filter_replace(const Call& call) {
  Workspace& work = call.work;
  const int64_t limit = call.get(2).is(Kind::none) ? -1 : as_integer(call.at(2));
  return replace_text(work, to_text(work, call.subject), to_text(work, call.at(0)), to_text(work, call.at(1)),
                      limit);
}

// A string, or a count of spaces.
std::string_view indentation(Workspace& work, const Value& width) {
  return as_string(width.is_integral() ? calculate(work, Operator::multiply, text_value(" "), width) : width);
}

Value filter_indent(const Call& call) {
  const std::string_view margin = indentation(call.work, call.get(0, integer_value(4)));
  const Value ended = call.work.concatenate(text_value(as_string(call.subject)), text_value("\n"));
  Writer out(call.work);
  bool is_first = true;
  for (const Value& line : split_lines(call.work, ended.text())) {
    if (!is_first) out.add("\n");
    if (is_first ? call.flag(1) : line.size > 0 || call.flag(2)) out.add(margin);
    out.add(line.text());
    is_first = false;
  }
  return out.keep();
}

Value filter_tojson(const Call& call) {
  JsonStyle style{.ascii_only = call.flag(0), .sorts_keys = call.flag(3)};
  if (!call.get(1).is(Kind::none)) {
    style.indent = indentation(call.work, call.at(1));
    style.after_item = ",";
  }
  if (!call.get(2).is(Kind::none)) {
    const Values separators = elements_of(call.work, call.at(2));
    if (separators.size() != 2) refuse_kind(call.at(2), "two separators");
    style.after_item = as_string(separators[0]);
    style.after_key = as_string(separators[1]);
  }
  Writer out(call.work);
  print_json(out, call.subject, style);
  return out.keep();
}

// Returns nullopt if Python would not parse the text as a number.
std::optional<Value> read_number(Workspace& work, std::string_view text, bool prefers_integer) {
  work.spend(text.size());
  const auto refuse_text = [&] { refuse_lacking("reading " + in_quotes(text) + " as a number"); };
  text = trim(text);
  // Python also knows underscores, and the digits and spaces of other scripts.
  for (const unsigned char byte : text) {
    if (byte == '_' || byte > '~' || byte == '\v' || byte == '\f') refuse_text();
  }
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  const char* const begin = text.data();
  const char* const end = begin + text.size();
  const auto is_whole = [&](const std::from_chars_result& result) {
    if (result.ec == std::errc::result_out_of_range) refuse_text();
    return result.ec == std::errc() && result.ptr == end;
  };
  int64_t integer = 0;
  if (prefers_integer && is_whole(std::from_chars(begin, end, integer))) return integer_value(integer);
  double real = 0;
  if (is_whole(std::from_chars(begin, end, real))) return real_value(real);
  return std::nullopt;
}

std::optional<Value> subject_as_number(const Call& call, bool prefers_integer) {
  if (call.subject.is(Kind::undefined)) refuse_kind(call.subject, "a number or a string");
  if (call.subject.is_text()) return read_number(call.work, call.subject.text(), prefers_integer);
  return call.subject.is_number() ? std::optional(call.subject) : std::nullopt;
}

Value filter_int(const Call& call) {
  const std::optional<Value> number = subject_as_number(call, true);
  if (!number) return call.get(0, integer_value(0));
  if (number->is_integral()) return integer_value(number->integer);
  if (std::abs(number->real) >= 0x1p63) refuse_lacking("an integer beyond 64 bits");
  return integer_value(static_cast<int64_t>(number->real));
}

Value filter_float(const Call& call) {
  const std::optional<Value> number = subject_as_number(call, false);
  if (!number) return call.get(0, real_value(0));
  return number->is_integral() ? real_value(static_cast<double>(number->integer)) : *number;
}

Value filter_abs(const Call& call) {
  const Value& number = call.subject;
  return apply_sign(number, number.is(Kind::real) ? std::signbit(number.real) : as_integer(number) < 0);
}

Value filter_default(const Call& call) {
  const bool is_missing = call.subject.is(Kind::undefined) || (call.flag(1) && !is_true(call.subject));
  return is_missing ? call.get(0, text_value("")) : call.subject;
}

Value filter_length(const Call& call) {
  return integer_value(static_cast<int64_t>(length_of(call.work, call.subject)));
}

Value filter_first(const Call& call) {
  const Values elements = elements_of(call.work, call.subject);
  return elements.empty() ? undefined_value() : elements.front();
}

Value filter_last(const Call& call) {
  if (call.subject.is(Kind::generator)) refuse_kind(call.subject, "a list");
  const Values elements = elements_of(call.work, call.subject);
  return elements.empty() ? undefined_value() : elements.back();
}

Value filter_reverse(const Call& call) {
  const auto reversed = [&](const Value& value) {
    return get_slice(call.work, value, none_value(), none_value(), integer_value(-1));
  };
  if (call.subject.is_text()) return reversed(call.subject);
  const Value list = reversed(items_value(Kind::list, elements_of(call.work, call.subject)));
  return call.subject.is(Kind::generator) ? list : call.work.keep_generator(list.span());
}

Value filter_items(const Call& call) {
  return call.work.keep_generator(call.subject.is(Kind::undefined) ? Values()
                                                                   : pairs_of(call.work, call.subject));
}

// Follows a path such as "function.name" or "content.0". None leads to the item itself.
Value follow_path(Workspace& work, Value item, const Value& path, const Value& fallback = none_value()) {
  const auto descend = [&](const Value& key) {
    // zrun runs a generator when it is made and Jinja when it is read. Only a namespace can change in
    // between.
    if (item.is(Kind::name_space)) refuse_lacking("a filter on the attributes of namespaces");
    item = get_item(work, item, key);
    if (item.is(Kind::undefined) && !fallback.is(Kind::none)) item = fallback;
  };
  if (!path.is_text()) {
    if (!path.is(Kind::none)) descend(path);
    return item;
  }
  work.spend(path.size);
  for (std::string_view rest = as_string(path);;) {
    const std::string_view part = rest.substr(0, rest.find('.'));
    const bool may_be_digits = !part.empty() && std::ranges::all_of(part, [](unsigned char byte) {
      return byte > '~' || (byte >= '0' && byte <= '9');
    });
    descend(may_be_digits ? read_number(work, part, true).value_or(Value()) : text_value(part));
    if (part.size() == rest.size()) return item;
    rest.remove_prefix(part.size() + 1);
  }
}

Value filter_join(const Call& call) {
  const std::string_view between = to_text(call.work, call.get(0, text_value("")));
  Writer out(call.work);
  std::string_view separator;
  for (const Value& item : elements_of(call.work, call.subject)) {
    out.add(std::exchange(separator, between));
    print_value(out, follow_path(call.work, item, call.get(1)));
  }
  return out.keep();
}

Value filter_sum(const Call& call) {
  Value total = call.get(1, integer_value(0));
  if (total.is_text()) refuse_kind(total, "a number or a list");
  for (const Value& item : elements_of(call.work, call.subject)) {
    total = calculate(call.work, Operator::add, total, follow_path(call.work, item, call.get(0)));
    if (total.is(Kind::real)) refuse_lacking("a sum of floats");  // Versions of Python round it differently.
  }
  return total;
}

Values comparison_keys(Workspace& work, Values items, const Value& path, bool minds_case) {
  const std::span<Value> keys = work.create_items(items.size());
  for (size_t index = 0; index < items.size(); ++index) {
    const Value key = follow_path(work, items[index], path);
    keys[index] = key.is_text() && !minds_case ? change_case(work, key.text(), Casing::lower) : key;
  }
  return keys;
}

Value sorted_list(Workspace& work, Values items, Values keys, const Value& descending) {
  const std::vector<size_t> order = sorted_order(work, keys, as_integer(descending) != 0);
  const std::span<Value> sorted = work.create_items(items.size());
  for (size_t place = 0; place < order.size(); ++place) sorted[place] = items[order[place]];
  return items_value(Kind::list, sorted);
}

Value filter_sort(const Call& call) {
  const Value path = call.get(2);
  if (path.is_text() && find_text(call.work, path.text(), ",") != std::string_view::npos) {
    refuse_lacking("sorting by several attributes");
  }
  const Values items = elements_of(call.work, call.subject);
  // As lists of one, equal keys need no order: the attribute may be missing from every item.
  std::vector<Value> keys;
  for (const Value& key : comparison_keys(call.work, items, path, call.flag(1))) {
    keys.push_back(items_value(Kind::list, {&key, 1}));
  }
  return sorted_list(call.work, items, keys, call.get(0, boolean_value(false)));
}

Value filter_dictsort(const Call& call) {
  const std::string_view by = as_string(call.get(1, text_value("key")));
  if (by != "key" && by != "value") refuse("dictsort cannot sort by {}; use 'key' or 'value'", in_quotes(by));
  const Values pairs = pairs_of(call.work, call.subject);
  const Values keys = comparison_keys(call.work, pairs, integer_value(by == "key" ? 0 : 1), call.flag(0));
  return sorted_list(call.work, pairs, keys, call.get(2, boolean_value(false)));
}

template <Operator Beats>
Value filter_extreme(const Call& call) {
  const Values items = elements_of(call.work, call.subject);
  if (items.empty()) return undefined_value();
  const Values keys = comparison_keys(call.work, items, call.get(1), call.flag(0));
  size_t best = 0;
  for (size_t index = 1; index < keys.size(); ++index) {
    if (relation_holds(call.work, Beats, keys[index], keys[best])) best = index;
  }
  return items[best];
}

Value filter_unique(const Call& call) {
  const Values items = elements_of(call.work, call.subject);
  const Values keys = comparison_keys(call.work, items, call.get(1), call.flag(0));
  std::vector<Value> kept;
  for (size_t index = 0; index < keys.size(); ++index) {
    require_hashable(call.work, keys[index]);
    if (relation_holds(call.work, Operator::not_in, keys[index],
                       items_value(Kind::list, keys.first(index)))) {
      kept.push_back(items[index]);
    }
  }
  return call.work.keep_generator(kept);
}

// The first argument names a filter or a test, and the others are for that.
Value call_by_name(Workspace& work, const Builtin* (*find)(std::string_view), const Value& subject,
                   Arguments arguments) {
  const Descent descent = work.enter_value();
  const std::string_view name = as_string(arguments.positional[0]);
  const Builtin* const builtin = find(name);
  if (builtin == nullptr) refuse_lacking("the filter or test " + in_quotes(name));
  arguments.positional = arguments.positional.subspan(1);
  return call_builtin(work, *builtin, subject, arguments);
}

// map and select take any false value for an empty list.
Values elements_if_true(const Call& call) {
  return is_true(call.subject) ? elements_of(call.work, call.subject) : Values();
}

Value map_attribute(const Call& call) {
  return follow_path(call.work, call.subject, call.at(0), call.get(1));
}

Value filter_map(const Call& call) {
  static constexpr Builtin by_attribute{"map", map_attribute, {"attribute", "default"}, 1};
  const Value keywords = items_value(Kind::list, call.arguments.keywords);
  if (call.arguments.positional.empty() &&
      relation_holds(call.work, Operator::not_in, text_value("attribute"), keywords)) {
    refuse("map has neither a filter nor an attribute; correct the template");
  }
  std::vector<Value> results;
  for (const Value& item : elements_if_true(call)) {
    results.push_back(call.arguments.positional.empty()
                          ? call_builtin(call.work, by_attribute, item, call.arguments)
                          : call_by_name(call.work, find_filter, item, call.arguments));
  }
  return call.work.keep_generator(results);
}

Value select_items(const Call& call, bool by_attribute, bool wanted) {
  Arguments arguments = call.arguments;
  Value path = none_value();
  if (by_attribute) {
    if (arguments.positional.empty()) refuse("the name of the attribute is missing; correct the template");
    path = arguments.positional[0];
    arguments.positional = arguments.positional.subspan(1);
  }
  if (arguments.positional.empty() && !arguments.keywords.empty()) refuse_lacking("a keyword without a test");
  std::vector<Value> kept;
  for (const Value& item : elements_if_true(call)) {
    call.work.spend(1);
    const Value tested = follow_path(call.work, item, path);
    if (is_true(arguments.positional.empty()
                    ? tested
                    : call_by_name(call.work, find_test, tested, arguments)) == wanted) {
      kept.push_back(item);
    }
  }
  return call.work.keep_generator(kept);
}

Value filter_escape(const Call& call) { return escape_html(call.work, subject_as_text(call)); }

constexpr auto filter_table = std::to_array<Builtin>({
    {"abs", filter_abs},
    {"capitalize", filter_change_case<Casing::capitalized>},
    {"count", filter_length},
    {"d", filter_default, {"default_value", "boolean"}},
    {"default", filter_default, {"default_value", "boolean"}},
    {"dictsort", filter_dictsort, {"case_sensitive", "by", "reverse"}},
    {"e", filter_escape},
    {"escape", filter_escape},
    {"first", filter_first},
    {"float", filter_float, {"default"}},
    {"indent", filter_indent, {"width", "first", "blank"}},
    {"int", filter_int, {"default"}},
    {"items", filter_items},
    {"join", filter_join, {"d", "attribute"}},
    {"last", filter_last},
    {"length", filter_length},
    {"list", [](const Call& call) { return items_value(Kind::list, elements_of(call.work, call.subject)); }},
    {"lower", filter_change_case<Casing::lower>},
    {"map", filter_map, {"*"}},
    {"max", filter_extreme<Operator::greater>, {"case_sensitive", "attribute"}},
    {"min", filter_extreme<Operator::less>, {"case_sensitive", "attribute"}},
    {"reject", [](const Call& call) { return select_items(call, false, false); }, {"*"}},
    {"rejectattr", [](const Call& call) { return select_items(call, true, false); }, {"*"}},
    {"replace", filter_replace, {"old", "new", "count"}, 2},
    {"reverse", filter_reverse},
    {"safe", [](const Call& call) { return text_value(to_text(call.work, call.subject), Kind::markup); }},
    {"select", [](const Call& call) { return select_items(call, false, true); }, {"*"}},
    {"selectattr", [](const Call& call) { return select_items(call, true, true); }, {"*"}},
    {"sort", filter_sort, {"reverse", "case_sensitive", "attribute"}},
    {"string", subject_as_text},
    {"sum", filter_sum, {"attribute", "start"}},
    {"title", filter_title},
    {"tojson", filter_tojson, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"trim", filter_trim, {"chars"}},
    {"unique", filter_unique, {"case_sensitive", "attribute"}},
    {"upper", filter_change_case<Casing::upper>},
});

}  // namespace

const Builtin* find_filter(std::string_view name) { return find_builtin(filter_table, name); }

}  // namespace zrun::jinja
