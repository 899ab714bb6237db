#include "cli/command.h"

#include "cli/console.h"

namespace zrun {
namespace {

std::string full_name(const CLI::App& command) {
  return (command.get_parent() != nullptr ? full_name(*command.get_parent()) + " " : "") + command.get_name();
}

// CLI11's own help shows its types and validators.
std::string help_text(const CLI::App& command) {
  std::string commands;
  std::string arguments;
  std::string options;
  const auto entry = [](std::string_view name, const std::string& description) {
    return fmt::format("  {:<21}  {}\n", name, description);
  };
  for (const CLI::App* child : command.get_subcommands({})) {
    commands += entry(child->get_name(), child->get_description());
  }
  for (const CLI::Option* option : command.get_options()) {
    if (option == command.get_help_ptr() || option == command.get_version_ptr()) continue;
    (option->get_positional() ? arguments : options) +=
        entry(option->get_name() + " " + option->get_option_text(), option->get_description());
  }
  options += entry("-h, --help", "Show this help") + entry("--version", "Show the version");
  return fmt::format("{}.\n\n{}\n{}{}\nOptions:\n{}\n{}", command.get_description(), command.get_usage(),
                     commands.empty() ? "" : "\nCommands:\n" + commands,
                     arguments.empty() ? "" : "\nArguments:\n" + arguments, options, command.get_footer());
}

std::string describe_usage_error(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<std::string> unused = app.remaining(true);
  // Only the option is named, because the words after it may be a token.
  for (const std::string& word : unused) {
    if (!word.starts_with('-')) continue;
    return fmt::format("there is no option {}{}", in_quotes(word.substr(0, word.find('='))),
                       word.starts_with("--token") ? "; put the token in HF_TOKEN" : "");
  }
  if (!app.get_subcommands({}).empty() && app.get_subcommands().empty()) {
    if (unused.empty()) return app.get_require_subcommand_min() > 0 ? "a command is needed" : error.what();
    // zrun's command is optional, so a misspelled one has been taken for the first argument.
    const std::vector<CLI::Option*>& parsed = app.parse_order();
    const std::string first = parsed.empty() ? unused.front() : parsed.front()->results().front();
    if (parsed.empty() || first.find_first_of("./") == std::string::npos) {
      return "there is no command " + in_quotes(first);
    }
  }
  return unused.empty() ? error.what() : "unexpected argument " + in_quotes(unused.front());
}

// Prints the error, also as the JSON result if that was requested, and returns the exit status.
int report_failure(const std::string& program, const Error& error, bool as_json) {
  std::fprintf(stderr, "%s: error: %s\n", program.c_str(), printable(error.what()).c_str());
  const int status = static_cast<int>(error.status());
  if (as_json) std::fputs(json_line({{"error", error.what()}, {"exit_status", status}}).c_str(), stdout);
  return status;
}

}  // namespace

std::string json_line(const OrderedJson& result) {
  return result.dump(-1, ' ', true, OrderedJson::error_handler_t::replace) + "\n";
}

CLI::App& describe_command(CLI::App& command, std::string_view arguments, const std::string& footer) {
  const std::string name = full_name(command);
  command.set_version_flag("--version", name.substr(0, name.find(' ')) + " " ZRUN_VERSION "\n");
  return *command.usage(std::string(trim(fmt::format("Usage: {} {}", name, arguments))))->footer(footer);
}

void add_repeated(CLI::App& command, const std::string& usage, std::vector<std::string>& texts,
                  const std::string& description) {
  const size_t space = usage.find(' ');
  // If the option were bound to the vector, CLI11 would read a text in brackets as a list.
  const auto append = [&texts](const std::string& text) { texts.push_back(text); };
  command.add_option_function<std::string>(usage.substr(0, space), append, description)
      ->option_text(usage.substr(space + 1))
      ->trigger_on_parse();
}

std::optional<std::string> parse_words(CLI::App& app, std::vector<std::string> words) {
  const auto chosen = [&] { return app.get_subcommands().empty() ? &app : app.get_subcommands().front(); };
  std::ranges::reverse(words);  // CLI11 takes the words from the back.
  try {
    app.parse(words);
    return std::nullopt;
  } catch (const CLI::CallForHelp&) {
    return help_text(*chosen());
  } catch (const CLI::CallForVersion& version) {
    return version.what();
  } catch (const CLI::ParseError& error) {
    throw InputError("{}; see {} --help", describe_usage_error(app, error), full_name(*chosen()));
  }
}

std::optional<int> parse_command_line(CLI::App& app, int argc, char** argv) {
  try {
    const std::optional<std::string> text = parse_words(app, {argv + 1, argv + argc});
    if (!text) return std::nullopt;
    print_result(*text);
    return 0;
  } catch (const Error& error) {
    return report_failure(app.get_name(), error, false);
  }
}

int run_command(const std::string& program, std::string_view interrupt_message, bool as_json,
                const std::function<CommandResult(Feedback&, const Interruption&)>& work,
                const std::function<void()>& after_failure) {
  std::signal(SIGPIPE, SIG_IGN);  // The work continues if the program that reads the log exits.
  std::signal(SIGXFSZ, SIG_IGN);
  const std::string interrupted = fmt::format("{}: {}\n", program, interrupt_message);
  const Interruption interruption(interrupted);
  Feedback feedback(standard_error_console());
  try {
    const CommandResult result = work(feedback, interruption);
    feedback.progress.clear();
    print_result(result.text);
    return static_cast<int>(result.passed ? ExitStatus::done : ExitStatus::failed);
  } catch (const std::exception& exception) {
    feedback.progress.clear();
    if (const int signal = interruption.signal(); signal != 0) {
      std::fputs(interrupted.c_str(), stderr);
      return Interruption::exit_status(signal);
    }
    const int status = report_failure(program, as_error(exception), as_json);
    after_failure();
    return status;
  }
}

}  // namespace zrun
