#include "cli/command.h"

#include "cli/console.h"

namespace zrun {
namespace {

// Prints the error, also as the JSON result if one was asked for, and gives the exit status.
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

std::optional<int> parse_command_line(CLI::App& app, int argc, char** argv) {
  const std::string version = app.get_name() + " " ZRUN_VERSION;
  app.set_version_flag("--version", version);
  for (CLI::App* command : app.get_subcommands({})) command->set_version_flag("--version", version);
  app.get_formatter()->enable_footer_formatting(false);
  try {
    app.parse(argc, argv);
    return std::nullopt;
  } catch (const CLI::Success& answered) {
    return app.exit(answered);
  } catch (const CLI::ParseError& error) {
    std::string problem = error.what();
    const std::vector<CLI::App*> chosen = app.get_subcommands();
    if (chosen.empty() && !app.get_subcommands({}).empty()) {
      const std::vector<std::string> words = app.remaining();
      problem = words.empty() ? "a command is needed" : "there is no command " + in_quotes(words.front());
    }
    // The words after an unknown option may be a token.
    for (const std::string& word : app.remaining(true)) {
      if (!word.starts_with('-')) continue;
      problem = "there is no option " + in_quotes(word.substr(0, word.find('=')));
      if (word.starts_with("--token")) problem += "; a token goes in HF_TOKEN";
      break;
    }
    const std::string command = app.get_name() + (chosen.empty() ? "" : " " + chosen.front()->get_name());
    return report_failure(app.get_name(), InputError("{}; see {} --help", problem, command), false);
  }
}

int run_command(const std::string& program, std::string_view last_words, bool as_json,
                const std::function<CommandResult(Feedback&, const Interruption&)>& work,
                const std::function<void()>& after_failure) {
  std::signal(SIGPIPE, SIG_IGN);  // A reader of the log that goes away must not end the work.
  std::signal(SIGXFSZ, SIG_IGN);
  const std::string interrupted = fmt::format("{}: {}\n", program, last_words);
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
