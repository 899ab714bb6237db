#include "data/jinja/builtins.h"

#include <cstdlib>
#include <ctime>

#include "core/text.h"
#include "data/jinja/operators.h"
#include "data/jinja/printing.h"

namespace zrun::jinja {
namespace {

void bind_arguments(Call& call, const Builtin& builtin) {
  const auto refuse_arguments = [&](std::string_view cause) {
    refuse("{} {}; correct the template", in_quotes(builtin.name), cause);
  };
  const auto& parameters = builtin.parameters;
  const Arguments& arguments = call.arguments;
  for (size_t index = 0; index < arguments.positional.size(); ++index) {
    if (index >= parameters.size() || parameters.at(index).empty()) {
      refuse_arguments("has too many arguments");
    }
    call.bound.at(index) = &arguments.positional[index];
  }
  for (size_t given = 0; given < arguments.keywords.size(); ++given) {
    const std::string_view keyword = arguments.keywords[given].text();
    const size_t index = std::ranges::find(parameters, keyword) - parameters.begin();
    if (index == parameters.size() || call.bound.at(index) != nullptr) {
      refuse_arguments("cannot take the argument " + in_quotes(keyword));
    }
    call.bound.at(index) = &arguments.named[given];
  }
  for (size_t index = 0; index < builtin.required; ++index) {
    if (call.bound.at(index) == nullptr) refuse_arguments("has too few arguments");
  }
}

template <Kind Wanted>
Value test_kind(const Call& call) {
  return boolean_value(call.subject.is(Wanted));
}

template <Operator Relation>
Value test_relation(const Call& call) {
  return boolean_value(relation_holds(call.work, Relation, call.subject, call.at(0)));
}

Value test_remainder(const Call& call, const Value& divisor, int64_t remainder) {
  return boolean_value(calculate(call.work, Operator::modulo, call.subject, divisor).integer == remainder);
}

Value test_identity(const Value& left, const Value& right) {
  if (left.kind != right.kind) return boolean_value(false);
  if (!left.is(Kind::none) && !left.is(Kind::boolean)) refuse_lacking("sameas on " + describe_kind(left));
  return boolean_value(is_true(left) == is_true(right));
}

Value test_sequence(const Call& call) {
  const Value& value = call.subject;
  return boolean_value(is_iterable(value) && !value.is(Kind::view) && !value.is(Kind::generator));
}

Value test_callable(const Call& call) {
  const Value& value = call.subject;
  return boolean_value(value.is(Kind::undefined) || value.is(Kind::macro) || value.is(Kind::function) ||
                       value.is(Kind::method));
}

constexpr auto test_table = std::to_array<Builtin>({
    {"defined", [](const Call& call) { return boolean_value(!call.subject.is(Kind::undefined)); }},
    {"undefined", test_kind<Kind::undefined>},
    {"none", test_kind<Kind::none>},
    {"boolean", test_kind<Kind::boolean>},
    {"integer", test_kind<Kind::integer>},
    {"float", test_kind<Kind::real>},
    {"mapping", test_kind<Kind::dict>},
    {"number", [](const Call& call) { return boolean_value(call.subject.is_number()); }},
    {"string", [](const Call& call) { return boolean_value(call.subject.is_text()); }},
    {"iterable", [](const Call& call) { return boolean_value(is_iterable(call.subject)); }},
    {"sequence", test_sequence},
    {"callable", test_callable},
    {"true", [](const Call& call) { return test_identity(call.subject, boolean_value(true)); }},
    {"false", [](const Call& call) { return test_identity(call.subject, boolean_value(false)); }},
    {"sameas", [](const Call& call) { return test_identity(call.subject, call.at(0)); }, {"other"}, 1},
    {"even", [](const Call& call) { return test_remainder(call, integer_value(2), 0); }},
    {"odd", [](const Call& call) { return test_remainder(call, integer_value(2), 1); }},
    {"divisibleby", [](const Call& call) { return test_remainder(call, call.at(0), 0); }, {"num"}, 1},
    {"in", test_relation<Operator::in>, {"seq"}, 1},
    {"==", test_relation<Operator::equal>, {"_"}, 1},
    {"eq", test_relation<Operator::equal>, {"_"}, 1},
    {"equalto", test_relation<Operator::equal>, {"_"}, 1},
    {"!=", test_relation<Operator::unequal>, {"_"}, 1},
    {"ne", test_relation<Operator::unequal>, {"_"}, 1},
    {"<", test_relation<Operator::less>, {"_"}, 1},
    {"lt", test_relation<Operator::less>, {"_"}, 1},
    {"lessthan", test_relation<Operator::less>, {"_"}, 1},
    {"<=", test_relation<Operator::at_most>, {"_"}, 1},
    {"le", test_relation<Operator::at_most>, {"_"}, 1},
    {">", test_relation<Operator::greater>, {"_"}, 1},
    {"gt", test_relation<Operator::greater>, {"_"}, 1},
    {"greaterthan", test_relation<Operator::greater>, {"_"}, 1},
    {">=", test_relation<Operator::at_least>, {"_"}, 1},
    {"ge", test_relation<Operator::at_least>, {"_"}, 1},
});

Value function_range(const Call& call) {
  const bool has_start = call.arguments.positional.size() > 1;
  const auto bounded = [](const Value& number) {
    constexpr int64_t largest = int64_t{1} << 60;  // No sum below overflows.
    if (as_integer(number) > largest || number.integer < -largest) refuse_lacking("a range beyond 60 bits");
    return number.integer;
  };
  const int64_t start = has_start ? bounded(call.at(0)) : 0;
  const int64_t stop = bounded(call.at(has_start ? 1 : 0));
  const int64_t step = bounded(call.get(2, integer_value(1)));
  if (step == 0) refuse_misuse("the step of a range is zero");
  const int64_t count =
      ceil_div(std::max<int64_t>(step > 0 ? stop - start : start - stop, 0), std::abs(step));
  if (count > max_range_items) {
    refuse("a range has {} items, more than {}; make it shorter", format_count(count),
           format_count(max_range_items));
  }
  Value range = call.work.keep(Kind::range, std::array{integer_value(start), integer_value(step)});
  range.size = static_cast<uint32_t>(count);
  return range;
}

Value function_dict(const Call& call) {
  const Arguments& arguments = call.arguments;
  std::vector<Value> entries;
  for (const Value& source : arguments.positional) {
    if (arguments.positional.size() > 1 || source.is(Kind::undefined)) {
      refuse_kind(source, "one dict or one list of pairs");
    }
    for (const Value& pair :
         source.is(Kind::dict) ? pairs_of(call.work, source) : elements_of(call.work, source)) {
      const Values halves = elements_of(call.work, pair);
      if (halves.size() != 2) refuse_kind(pair, "a pair");
      entries.push_back(halves[0]);
      entries.push_back(halves[1]);
    }
  }
  for (size_t index = 0; index < arguments.keywords.size(); ++index) {
    entries.push_back(arguments.keywords[index]);
    entries.push_back(arguments.named[index]);
  }
  return make_dict(call.work, entries);
}

Value function_namespace(const Call& call) {
  const Value dict = function_dict(call);
  const Value name_space{.kind = Kind::name_space, .attributes = call.work.create<Attribute>()};
  for (size_t index = 0; index < dict.size; ++index) {
    set_attribute(call.work, name_space, as_string(dict.items[index]), dict.dict_values()[index]);
  }
  return name_space;
}

Value function_raise_exception(const Call& call) {
  constexpr size_t longest_bytes = 1000;
  const std::string_view message = to_text(call.work, call.at(0));
  const size_t kept = character_start(message, std::min(message.size(), longest_bytes));
  refuse("the template says \"{}{}\"; change the data to suit it", printable_line(message.substr(0, kept)),
         kept < message.size() ? "..." : "");
}

// SOURCE_DATE_EPOCH is read in UTC, so that it gives the same text on every machine.
std::tm template_time() {
  constexpr std::time_t last_second = 253'402'300'799;  // The end of the year 9999.
  std::tm parts{};
  const char* const variable = std::getenv("SOURCE_DATE_EPOCH");
  const std::string_view fixed = variable != nullptr ? variable : "";
  if (fixed.empty()) {
    const std::time_t now = std::time(nullptr);
    localtime_r(&now, &parts);
    return parts;
  }
  const std::time_t seconds = parse_number<std::time_t>(fixed).value_or(-1);
  if (seconds < 0 || seconds > last_second) {
    refuse("SOURCE_DATE_EPOCH is {}; set it to the seconds since 1970, or unset it", in_quotes(fixed));
  }
  gmtime_r(&seconds, &parts);
  return parts;
}

Value function_strftime_now(const Call& call) {
  constexpr size_t steps_per_field = 20;
  std::string_view format = as_string(call.at(0));
  if (format.find('\0') != std::string_view::npos) refuse_lacking("a null character in the format of a time");
  call.work.spend(steps_per_field);
  const std::tm now = template_time();
  Writer out(call.work);
  for (size_t start = format.find('%'); start != std::string_view::npos; start = format.find('%')) {
    call.work.spend(steps_per_field);
    out.add(format.substr(0, start));
    format.remove_prefix(start);
    const std::string field(format.substr(0, format.starts_with("%-") ? 3 : 2));
    if (field.size() < 2 || std::string_view("aAbBcCdDeFGhHIjklmMnpRStTuUVwWxXyY%").find(field.back()) ==
                                std::string_view::npos) {
      refuse_lacking(in_quotes(field) + " in the format of a time");
    }
    std::array<char, 128> text{};
    out.add({text.data(), std::strftime(text.data(), text.size(), field.c_str(), &now)});
    format.remove_prefix(field.size());
  }
  out.add(format);
  return out.keep();
}

// These count as defined, as they do in Jinja.
Value function_lacking(const Call& /*call*/) { refuse_lacking("cycler, joiner or lipsum"); }

constexpr auto function_table = std::to_array<Builtin>({
    {"range", function_range, {"_", "_", "_"}, 1},
    {"dict", function_dict, {"*"}},
    {"namespace", function_namespace, {"*"}},
    {"raise_exception", function_raise_exception, {"message"}, 1},
    {"strftime_now", function_strftime_now, {"format"}, 1},
    {"cycler", function_lacking, {"*"}},
    {"joiner", function_lacking, {"*"}},
    {"lipsum", function_lacking, {"*"}},
});

}  // namespace

Value call_builtin(Workspace& work, const Builtin& builtin, const Value& subject,
                   const Arguments& arguments) {
  work.spend(1);
  Call call{.work = work, .subject = subject, .arguments = arguments};
  if (builtin.parameters[0] != "*") bind_arguments(call, builtin);
  return builtin.run(call);
}

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name) {
  for (const Builtin& builtin : table) {
    if (builtin.name == name) return &builtin;
  }
  return nullptr;
}

const Builtin* find_test(std::string_view name) { return find_builtin(test_table, name); }
const Builtin* find_function(std::string_view name) { return find_builtin(function_table, name); }

}  // namespace zrun::jinja
