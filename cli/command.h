#pragma once

#include <CLI/CLI.hpp>
#include <functional>

#include "cli/interruption.h"
#include "core/feedback.h"
#include "core/json.h"
#include "core/text.h"

// What zrun, zckpt and zupload share: parsing, help, and the way a command reports its result.
namespace zrun {

// Sets the help of a program or command. `arguments` follow its name in the usage line, and `footer` has the
// examples.
CLI::App& describe_command(CLI::App& command, std::string_view arguments, const std::string& footer);

// Adds an option that takes a value. `usage` is as the help shows it, such as "--ranks N".
template <class Value>
CLI::Option* add_value(CLI::App& command, const std::string& usage, Value& value,
                       const std::string& description) {
  const size_t space = usage.find(' ');
  return command.add_option(usage.substr(0, space), value, description)->option_text(usage.substr(space + 1));
}

// The same for an option that may be repeated, with one text each time.
void add_repeated(CLI::App& command, const std::string& usage, std::vector<std::string>& texts,
                  const std::string& description);

// CLI11's own range check accepts NaN, and its message is hard to read.
template <class Number>
CLI::Validator in_range(Number minimum, Number maximum) {
  const auto check = [=](const std::string& text) {
    Number number{};
    if (CLI::detail::lexical_cast(text, number) && number >= minimum && number <= maximum) {
      return std::string();
    }
    return fmt::format("{} is not a {} from {} to {}", in_quotes(text),
                       std::is_integral_v<Number> ? "whole number" : "number", minimum, maximum);
  };
  return {check, ""};
}

// Returns the help or the version, if the words ask for one. Throws an InputError for wrong usage.
std::optional<std::string> parse_words(CLI::App& app, std::vector<std::string> words);

// The same, but it prints the text or the error. Returns an exit status if the program should end now.
std::optional<int> parse_command_line(CLI::App& app, int argc, char** argv);

// One line of ASCII JSON, with its line feed. Bytes that are not UTF-8, as a path may have, become U+FFFD.
std::string json_line(const OrderedJson& result);

struct CommandResult {
  std::string text;  // For standard output.
  bool passed = true;
};

// Runs `work` with a progress display, prints its result or error, and returns the exit status. A signal ends
// it within a second and prints `interrupt_message`. `after_failure` runs after any other error has been
// printed.
int run_command(
    const std::string& program, std::string_view interrupt_message, bool as_json,
    const std::function<CommandResult(Feedback&, const Interruption&)>& work,
    const std::function<void()>& after_failure = [] {});

}  // namespace zrun
