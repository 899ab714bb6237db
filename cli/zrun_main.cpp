#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "cli/console.h"
#include "cli/doctor/doctor.h"
#include "cli/inference/inference.h"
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

using Command = ZrunArguments::Command;

// Safe on any thread, because it takes no lock that a stuck thread could hold. It overwrites a progress bar.
void print_line(const std::string& text) {
  const std::string line =
      (standard_error_console().columns() > 0 ? "\r\x1b[K" : "") + printable(text) + "\n";
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, line.data(), line.size());
}

void print_error(const Error& error) { print_line(fmt::format("zrun: error: {}", error.what())); }

void print_result_line(const std::string& line) { print_result(printable(line) + "\n"); }

PreviewFormat choose_preview_format(const ZrunArguments& arguments) {
  const auto is_set = [](const char* name) { return !process_environment(name).empty(); };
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

int run_training(const Config& config, JobControl& job) {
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

int run(const std::vector<std::string>& words, JobControl& job) {
  const ZrunArguments arguments = make_on_every_rank(job, [&] { return parse_zrun_arguments(words); });
  const Console console = standard_error_console();
  const auto own_config = [&](RequiredKeys required) {
    return load_config(arguments.config, arguments.overrides, required);
  };
  const auto shared_config = [&](RequiredKeys required) {
    return make_on_every_rank(job, [&] { return own_config(required); });
  };
  switch (arguments.command) {
    case Command::train: return run_training(shared_config(RequiredKeys::for_training), job);
    case Command::plan:
      on_first_rank(job, [&] {
        const PlanReport report =
            plan_run(own_config(RequiredKeys::base_model), arguments.ranks.value_or(job.ranks()),
                     arguments.ranks_per_host, arguments.rates, console);
        print_result(arguments.json ? report.json.dump(2) + "\n" : report.text);
      });
      break;
    case Command::probe:
      probe(shared_config(RequiredKeys::for_training), arguments.sizes, job, console, print_result_line);
      break;
    case Command::preview: {
      const Config config = shared_config(RequiredKeys::for_training);
      const PreviewFormat format = choose_preview_format(arguments);
      on_first_rank(job, [&] { preview(config, format, arguments.limit, console, print_result); });
      break;
    }
    case Command::evaluate:
      evaluate(shared_config(RequiredKeys::base_model), arguments.model,
               {arguments.includes_training_data, arguments.json}, job, console, print_result_line);
      break;
    case Command::generate:
      generate(shared_config(RequiredKeys::base_model), arguments.model, arguments.generation, job, console,
               print_result);
      break;
    case Command::merge:
      on_first_rank(job, [&] {
        const bool is_named = std::ranges::count(arguments.overrides, "lora_model_dir", &Override::key) > 0;
        const Path folder = merge(own_config(RequiredKeys::for_merging), is_named, console);
        print_result_line("saved the merged model in " + folder.string());
      });
      break;
    case Command::track:
      on_first_rank(job, [&] {
        print_result_line("sent the log in " + track(own_config(RequiredKeys::base_model), console).string());
      });
      break;
    case Command::doctor:
      LaunchedRank(job, console).run([&] { doctor(job, arguments.quick, print_result_line); });
      break;
    case Command::print_text: break;  // main has printed it, before joining the job.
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
