#include "data/jinja/template.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "data/jinja/builtins.h"
#include "data/jinja/program.h"

namespace zrun::jinja {
namespace {

Value import_text(Workspace& work, std::string_view text) {
  work.allow_for(text.size());
  if (find_invalid_utf8(text)) refuse("the text {} is not UTF-8; convert the data", in_quotes(text));
  return text_value(text);
}

Value import_number(const nlohmann::ordered_json& number) {
  // A JSON parser turns longer integers into floats, while Python would print every digit.
  const bool fits = number.is_number_float()
                        ? std::abs(number.get<double>()) < 0x1p63
                        : !number.is_number_unsigned() || number.get<uint64_t>() <= INT64_MAX;
  if (!fits) {
    refuse("the number {} is beyond 63 bits; write it as a string in the data", number.get<double>());
  }
  return number.is_number_float() ? real_value(number.get<double>()) : integer_value(number.get<int64_t>());
}

Value import_json(Workspace& work, const nlohmann::ordered_json& json) {
  if (json.is_string()) return import_text(work, json.get_ref<const std::string&>());
  work.allow_for(0);
  if (json.is_boolean()) return boolean_value(json.get<bool>());
  if (json.is_number()) return import_number(json);
  if (!json.is_structured()) return none_value();

  const Descent descent = work.enter_value();
  const size_t size = json.size();
  const size_t keys = json.is_object() ? size : 0;
  std::vector<Value> items(keys + size);
  size_t index = 0;
  for (auto member = json.begin(); member != json.end(); ++member, ++index) {
    if (json.is_object()) items[index] = import_text(work, member.key());
    items[keys + index] = import_json(work, member.value());
  }
  return items_value(json.is_object() ? Kind::dict : Kind::list,
                     work.keep(Kind::list, items).span().first(size));
}

Value import_variable(Workspace& work, const nlohmann::ordered_json& variables, const Variable& variable) {
  const auto found = variables.find(variable.name);
  try {
    if (found != variables.end()) return import_json(work, *found);
  } catch (const Refusal& refusal) {
    refuse_at(variable.line, "in {}, {}", in_quotes(variable.name), refusal.what());
  }
  const Builtin* const function = find_function(variable.name);
  return function != nullptr ? Value{.kind = Kind::function, .function = function}
                             : undefined_value(variable.name);
}

[[noreturn]] void report_refusal(const Program& program, const Refusal& refusal) {
  throw InputError("{}:{}: {}", program.origin, refusal.line, refusal.what());
}

}  // namespace

Template::Template(std::string_view source, std::string origin) {
  const auto program = std::make_shared<Program>();
  program->origin = std::move(origin);
  try {
    if (std::ssize(source) > max_source_bytes) {
      refuse_at(1, "the template is larger than {}; shorten it", format_bytes(max_source_bytes));
    }
    program->top = parse_template(source);
    resolve_names(*program);
  } catch (const Refusal& refusal) {
    report_refusal(*program, refusal);
  }
  program_ = program;
}

bool Template::has_generation_blocks() const { return program_->has_generation_blocks; }

Rendering Template::trace(const nlohmann::ordered_json& variables,
                          std::span<const std::string_view> traced) const {
  expect(variables.is_object(), "a template's variables to be an object");
  try {
    Workspace work;
    for (const std::string_view text : traced) work.trace(text);
    std::vector<Value> values;
    values.reserve(program_->variables.size());
    for (const Variable& variable : program_->variables) {
      values.push_back(import_variable(work, variables, variable));
    }
    return run_program(*program_, work, values);
  } catch (const Refusal& refusal) {
    report_refusal(*program_, refusal);
  }
}

}  // namespace zrun::jinja
