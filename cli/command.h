#pragma once

#include <CLI/CLI.hpp>
#include <functional>

#include "cli/interruption.h"
#include "core/feedback.h"
#include "core/json.h"

// How every command of zupload and zckpt begins and ends.
namespace zrun {

// The exit status, if the command line is wrong or has been answered.
std::optional<int> parse_command_line(CLI::App& app, int argc, char** argv);

// In ASCII, with its line feed. A path's bytes that are not UTF-8 become U+FFFD.
std::string json_line(const OrderedJson& result);

struct CommandResult {
  std::string text;  // For standard output.
  bool passed = true;
};

// Runs `work` under a progress display, prints its result or why it failed, and gives the exit status. A
// signal ends it within a second, with `last_words`. `after_failure` follows the message of any other
// failure.
int run_command(
    const std::string& program, std::string_view last_words, bool as_json,
    const std::function<CommandResult(Feedback&, const Interruption&)>& work,
    const std::function<void()>& after_failure = [] {});

}  // namespace zrun
