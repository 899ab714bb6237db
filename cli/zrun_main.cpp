#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "cli/console.h"
#include "cli/doctor/doctor.h"
#include "cli/inference/evaluate.h"
#include "cli/interruption.h"
#include "cli/merge/merge.h"
#include "cli/plan/plan.h"
#include "cli/preview/preview.h"
#include "cli/probe/probe.h"
#include "cli/stop_signals.h"
#include "cli/track/track.h"
#include "cli/zrun_arguments.h"
#include "comm/every_rank.h"
#include "comm/launcher.h"
#include "core/text.h"
#include "runtime/train/setup/launched_rank.h"
#include "runtime/train/trainer.h"

namespace zrun {
namespace {

// Safe on any thread, because it takes no lock that a stuck thread could hold. It overwrites a progress bar.
void print_line(const std::string& text) {
  const std::string line =
      (standard_error_console().columns() > 0 ? "\r\x1b[K" : "") + printable(text) + "\n";
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, line.data(), line.size());
}

void print_error(const Error& error) { print_line(fmt::format("zrun: error: {}", error.what())); }

void print_result_line(const std::string& line) { print_result(printable(line) + "\n"); }

void run_doctor(bool quick, JobControl& job) {
  LaunchedRank rank(job, standard_error_console());
  rank.run([&] { doctor(job, quick, print_result_line); });
}

void run_plan(const ZrunArguments& arguments, int launched_ranks) {
  const Config config = load_config(arguments.config, arguments.overrides, RequiredKeys::base_model);
  const PlanReport report =
      plan_run(config, {arguments.ranks.value_or(launched_ranks), arguments.rates}, standard_error_console());
  print_result(arguments.json ? report.json.dump(2) + "\n" : report.text);
}

void run_merge(const ZrunArguments& arguments) {
  const Config config = load_config(arguments.config, arguments.overrides, RequiredKeys::for_merging);
  const bool is_named = std::ranges::count(arguments.overrides, "lora_model_dir", &Override::key) > 0;
  print_result_line("saved the merged model in " +
                    merge(config, is_named, standard_error_console()).string());
}

void run_inference(const ZrunArguments& arguments, JobControl& job) {
  const Config config = make_on_every_rank(
      job, [&] { return load_config(arguments.config, arguments.overrides, RequiredKeys::base_model); });
  if (arguments.command == ZrunArguments::Command::generate) {
    return generate(config, arguments.model, arguments.generation, job, standard_error_console(),
                    print_result);
  }
  evaluate(config, arguments.model, {arguments.includes_training_data, arguments.json}, job,
           standard_error_console(), print_result_line);
}

PreviewFormat choose_preview_format(const ZrunArguments& arguments) {
  const auto is_set = [](const char* name) {
    return std::getenv(name) != nullptr && *std::getenv(name) != 0;
  };
  if (arguments.json) return PreviewFormat::json_lines;
  const bool coloured = is_set("FORCE_COLOR") || (::isatty(STDOUT_FILENO) != 0 && !is_set("NO_COLOR"));
  return coloured ? PreviewFormat::coloured_text : PreviewFormat::text;
}

// The help and the version are printed without joining the job. Usage errors wait, so that one rank reports
// them.
std::optional<std::string> text_asked_for(const std::vector<std::string>& words) {
  try {
    const ZrunArguments arguments = parse_zrun_arguments(words);
    if (arguments.command == ZrunArguments::Command::print_text) return arguments.text;
  } catch (const InputError&) {
    return std::nullopt;
  }
  return std::nullopt;
}

int run(const std::vector<std::string>& words, JobControl& job) {
  const ZrunArguments arguments = make_on_every_rank(job, [&] { return parse_zrun_arguments(words); });
  if (arguments.command == ZrunArguments::Command::doctor) {
    run_doctor(arguments.quick, job);
    return 0;
  }
  if (arguments.command == ZrunArguments::Command::plan) {
    on_first_rank(job, [&] { run_plan(arguments, job.ranks()); });
    return 0;
  }
  if (arguments.command == ZrunArguments::Command::track) {
    on_first_rank(job, [&] {
      const Config config = load_config(arguments.config, arguments.overrides, RequiredKeys::base_model);
      print_result_line("sent the log in " + track(config, standard_error_console()).string());
    });
    return 0;
  }
  if (arguments.command == ZrunArguments::Command::merge) {
    on_first_rank(job, [&] { run_merge(arguments); });
    return 0;
  }
  if (arguments.command == ZrunArguments::Command::evaluate ||
      arguments.command == ZrunArguments::Command::generate) {
    run_inference(arguments, job);
    return 0;
  }
  const Config config =
      make_on_every_rank(job, [&] { return load_config(arguments.config, arguments.overrides); });
  if (arguments.command == ZrunArguments::Command::preview) {
    const PreviewFormat format = choose_preview_format(arguments);
    on_first_rank(job,
                  [&] { preview(config, format, arguments.limit, standard_error_console(), print_result); });
    return 0;
  }
  if (arguments.command == ZrunArguments::Command::probe) {
    probe(config, arguments.sizes, job, standard_error_console(), print_result_line);
    return 0;
  }
  std::signal(SIGPIPE, SIG_IGN);  // Training continues if the program that reads the log exits.
  if (const int signal = train(config, job, standard_error_console(), stop_on_signals(job.rank() == 0))) {
    return Interruption::exit_status(signal);
  }
  // print_result would throw if nobody reads the output any more, but the run has succeeded.
  if (job.rank() == 0) {
    std::puts(printable((config.adapter.enabled ? "saved the adapter in " : "saved the model in ") +
                        config.saving.output_dir.string())
                  .c_str());
  }
  return 0;
}

}  // namespace
}  // namespace zrun

int main(int argc, char** argv) {
  zrun::reserve_standard_descriptors();
  std::signal(SIGXFSZ, SIG_IGN);  // A file over the size limit is then an error that can be reported.
  // The communicator outlives the error message, because mpirun kills all ranks once one has exited.
  std::unique_ptr<zrun::JobControl> job;
  try {
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (const std::optional<std::string> text = zrun::text_asked_for(words)) {
      if (zrun::launcher_rank() == 0) zrun::print_result(*text);
      return 0;
    }
    job = zrun::join_job({.notify = [](const zrun::Message& message) { zrun::print_line(message.line()); },
                          .report = zrun::print_error,
                          .may_exit = true});
    return zrun::run(words, *job);
  } catch (const zrun::JobFailure& reported) {
    return static_cast<int>(reported.status());
  } catch (const std::exception& exception) {
    const zrun::Error error = zrun::as_error(exception);
    // A rank that could not join may be the only one that knows why.
    if (!job || job->rank() == 0) {
      std::fprintf(stderr, "zrun: error: %s\n", zrun::printable(error.what()).c_str());
    }
    return static_cast<int>(error.status());
  }
}
