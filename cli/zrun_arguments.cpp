#include "cli/zrun_arguments.h"

#include <CLI/CLI.hpp>

#include "core/text.h"

namespace zrun {
namespace {

constexpr const char* examples = R"(Examples:
  zrun train.cfg                   one rank, on all cores
  mpirun -np 5 zrun train.cfg      five ranks
  zrun train.cfg --zero_stage=3    any key of the file can be overridden
  zrun train.cfg --resume_from_checkpoint=out/checkpoint-100
  zrun train.cfg --profile         also write a Perfetto trace
  zrun plan train.cfg              memory, disk and traffic, and whether the run fits
  zrun plan train.cfg --device=cuda --ranks 64 --memory 80GiB --tflops 400 --link 50GB/s
  zrun probe train.cfg             time real updates at growing micro-batch sizes
  zrun preview train.cfg           show the samples, with their trained tokens marked
  zrun merge train.cfg             add the LoRA adapter in output_dir to its model
  zrun doctor                      check a new machine before paying for a long run

Exit status: 0 done; 2 wrong usage, configuration or input; 75 worth running again; 128 + N after signal N;
else 1. Ctrl-C, SIGTERM, SIGUSR1 and SIGHUP save a checkpoint first.
)";

constexpr const char* plan_examples = R"(Examples:
  zrun plan train.cfg --ranks 5
  zrun plan train.cfg --ranks 8 --zero_stage=3 --json
  zrun plan train.cfg --device=cuda --ranks 64 --memory 80GiB --tflops 400 --link 50GB/s
)";

constexpr const char* probe_examples = R"(Examples:
  zrun probe train.cfg
  mpirun -np 5 zrun probe train.cfg --sizes 4,8,12
)";

constexpr const char* preview_examples = R"(Examples:
  zrun preview train.cfg | less -R
  zrun preview train.cfg --json --sequence_len=512
)";

constexpr const char* merge_examples = R"(Examples:
  zrun merge train.cfg
  zrun merge train.cfg --lora_model_dir=out/checkpoint-100
)";

constexpr const char* doctor_examples = R"(Examples:
  zrun doctor --quick
  mpirun -np 8 zrun doctor         also the collectives among 8 ranks
)";

CLI::App& add_zrun_command(CLI::App& app, const std::string& name, const std::string& description,
                           const char* command_examples) {
  const std::string_view config = name == "doctor" ? "" : " CONFIG [--KEY=VALUE ...]";
  CLI::App& command = *app.add_subcommand(name, description);
  command.usage(fmt::format("Usage: zrun {}{} [OPTIONS]", name, config))->footer(command_examples);
  command.set_version_flag("--version", "zrun " ZRUN_VERSION);
  return command;
}

// Overrides are open-ended, so they are set aside before CLI11 sees the rest. axolotl's flags have dashes.
std::optional<Override> as_override(const std::string& word) {
  const size_t equals = word.find('=');
  if (!word.starts_with("--") || equals == std::string::npos) return std::nullopt;
  Override flag{word.substr(2, equals - 2), word.substr(equals + 1)};
  std::ranges::replace(flag.key, '-', '_');
  const bool is_option =
      flag.key == "ranks" || flag.key == "tflops" || flag.key == "link" || flag.key == "sizes";
  return is_option ? std::nullopt : std::optional(flag);
}

// Bytes a second, from 50GB/s or, as networks are sold, 400Gbit/s.
double parse_link_rate(const std::string& text) {
  std::string size = text;
  for (const std::string_view ending : {"/s", "ps"}) {
    if (size.ends_with(ending)) size.resize(size.size() - ending.size());
  }
  if (size.ends_with("bit")) size.resize(size.size() - 2);
  const bool has_unit = size.ends_with('b') || size.ends_with('B');
  const int64_t count = has_unit ? parse_bytes(size).value_or(0) : 0;
  if (count == 0) {
    throw InputError("--link must be a rate such as 50GB/s or 400Gbit/s, not {}", in_quotes(text));
  }
  return static_cast<double>(count) / (size.ends_with('b') ? 8 : 1);
}

}  // namespace

ZrunArguments parse_zrun_arguments(const std::vector<std::string>& words) {
  ZrunArguments arguments;
  std::vector<std::string> others;
  for (const std::string& word : words) {
    if (std::optional<Override> flag = as_override(word)) {
      arguments.overrides.push_back(std::move(*flag));
    } else {
      others.insert(others.begin(), word);  // CLI11 takes them last first.
    }
  }

  std::string config;
  CLI::App app("Trains a language model with ZeRO sharding.", "zrun");
  app.usage("Usage: zrun [plan|probe|preview|merge] CONFIG [--KEY=VALUE ...]\n       zrun doctor [--quick]")
      ->footer(examples)
      ->allow_extras();
  app.get_formatter()->enable_footer_formatting(false);
  app.set_version_flag("--version", "zrun " ZRUN_VERSION);
  app.add_option("CONFIG", config, "A YAML file; docs/configuration.md lists its keys");
  const CLI::Option* profile =
      app.add_flag("--profile", "Write a trace of all ranks to output_dir/profile.json");
  std::optional<std::string> memory;
  std::optional<double> tflops;
  std::optional<std::string> link;
  const auto add_config_and_memory = [&](CLI::App& command) {
    command.add_option("CONFIG", config, "A YAML file");
    command.add_option("--memory", memory, "Of one rank, as in 80GiB; default what this machine has");
  };
  CLI::App& plan =
      add_zrun_command(app, "plan", "Say what the run needs, without starting it", plan_examples);
  add_config_and_memory(plan);
  plan.add_option("--ranks", arguments.ranks, "Default 1, or the launcher's")->check(CLI::Range(1, 1 << 20));
  CLI::Option* compute =
      plan.add_option("--tflops", tflops, "That a rank sustains; adds an estimate of step time")
          ->check(CLI::Range(1e-6, 1e6));
  plan.add_option("--link", link, "That a rank can send, as in 50GB/s or 400Gbit/s")->needs(compute);
  plan.add_flag("--json", arguments.json, "Print JSON");
  CLI::App& probe =
      add_zrun_command(app, "probe", "Time real updates at growing micro-batch sizes", probe_examples);
  add_config_and_memory(probe);
  probe.add_option("--sizes", arguments.sizes, "As in 4,8,12; default 1, 2, 4 and on to 64")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::Range(int64_t{1}, max_micro_batch_tokens));
  app.require_subcommand(0, 1);
  CLI::App& preview =
      add_zrun_command(app, "preview", "Print the samples that the run would use", preview_examples);
  preview.add_option("CONFIG", config, "A YAML file");
  preview.add_flag("--json", arguments.json, "Print input_ids and labels as JSON Lines");
  CLI::App& merge = add_zrun_command(
      app, "merge", "Write base_model with its LoRA adapter added in to output_dir/merged", merge_examples);
  merge.add_option("CONFIG", config,
                   "A YAML file; --lora_model_dir=DIR names an adapter other than output_dir's");
  CLI::App& doctor =
      add_zrun_command(app, "doctor", "Check and time this machine's GPUs, or its CPU", doctor_examples);
  doctor.add_flag("--quick", arguments.quick, "Check only a few small cases of each kernel");
  try {
    app.parse(others);
  } catch (const CLI::CallForHelp&) {
    return {.command = ZrunArguments::Command::print_text, .text = app.help()};
  } catch (const CLI::CallForVersion& version) {
    return {.command = ZrunArguments::Command::print_text, .text = std::string(version.what()) + "\n"};
  } catch (const CLI::ParseError& error) {
    throw InputError("{}; see zrun --help", error.what());
  }

  if (const std::vector<std::string> extras = app.remaining(true); !extras.empty()) {
    throw InputError(
        "unexpected argument {}; give one config file, and overrides as --key=value (see zrun --help)",
        in_quotes(extras[0]));
  }
  if (*profile) arguments.overrides.push_back({"profile", "true"});
  if (memory) arguments.overrides.push_back({"memory", *memory});
  if (tflops && std::isnan(*tflops)) throw InputError("--tflops must be a number");
  if (tflops) arguments.rates = {*tflops * 1e12, link ? std::optional(parse_link_rate(*link)) : std::nullopt};
  if (doctor.parsed()) {
    if (!config.empty() || !arguments.overrides.empty()) {
      throw InputError("'zrun doctor' takes no config and no keys; see zrun --help");
    }
    arguments.command = ZrunArguments::Command::doctor;
    return arguments;
  }
  if (config.empty()) throw InputError("no config file given; run 'zrun train.cfg', or see zrun --help");
  arguments.config = config;
  if (plan.parsed()) arguments.command = ZrunArguments::Command::plan;
  if (probe.parsed()) arguments.command = ZrunArguments::Command::probe;
  if (merge.parsed()) arguments.command = ZrunArguments::Command::merge;
  if (preview.parsed()) arguments.command = ZrunArguments::Command::preview;
  return arguments;
}

}  // namespace zrun
