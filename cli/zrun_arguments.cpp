#include "cli/zrun_arguments.h"

#include "cli/command.h"
#include "runtime/config/config_keys.h"

namespace zrun {
namespace {

using Command = ZrunArguments::Command;

constexpr const char* overview_footer = R"(Examples:
  zrun train.cfg                        train on one rank; the command 'train' is optional
  mpirun -np 8 zrun train.cfg           train on 8 ranks, one for each GPU
  zrun train.cfg --learning-rate 1e-4   override any key of the config
  zrun plan train.cfg --ranks 8         check that the run fits before you start it
  zrun plan --help                      show a command's options and more examples

Exit status: 0 success; 2 invalid usage, config or input; 75 temporary failure, so try again;
128 + N stopped by signal N; 1 any other failure.
)";

constexpr const char* train_footer = R"(Examples:
  zrun train job.yml
  mpirun -np 8 zrun train job.yml --zero-stage 3 --learning-rate 1e-4
  zrun train job.yml --resume-from-checkpoint out/checkpoint-100
  zrun train job.yml --profile          also write a Perfetto trace to output_dir/profile.json

Any key of the config can be an option: --max-steps 10 and --max_steps=10 mean the same.
On Ctrl-C, SIGTERM, SIGUSR1 or SIGHUP, zrun saves a checkpoint and then exits.
)";

constexpr const char* plan_footer = R"(Examples:
  zrun plan train.cfg --ranks 5
  zrun plan train.cfg --ranks 8 --zero-stage 3 --json
  zrun plan train.cfg --device cuda --ranks 64 --memory 80GiB --ranks-per-host 8
  zrun plan train.cfg --device cuda --ranks 64 --tflops 400 --link 400Gbit/s --host-link 450GB/s
)";

constexpr const char* probe_footer = R"(Examples:
  zrun probe train.cfg
  mpirun -np 5 zrun probe train.cfg --sizes 4,8,12
)";

constexpr const char* preview_footer = R"(Examples:
  zrun preview train.cfg --limit 3
  zrun preview train.cfg --json --sequence-len 512 > samples.jsonl
)";

constexpr const char* evaluate_footer = R"(Examples:
  zrun evaluate train.cfg                              the run's result, on its validation data
  zrun evaluate train.cfg --model out/checkpoint-100
  zrun evaluate train.cfg --base --json

Without val_set_size or test_datasets, the loss is that of the training data.
)";

constexpr const char* generate_footer = R"(Examples:
  zrun generate train.cfg --prompt 'Who founded the town?'
  zrun generate train.cfg --chat --temperature 0.7     type one turn per line, and end with Ctrl-D
  zrun generate train.cfg --model out/checkpoint-100 < prompt.txt

zrun formats the prompt as it formats the training data. 'zrun inference' is the same command.
)";

constexpr const char* merge_footer = R"(Examples:
  zrun merge train.cfg                                       merge the adapter in output_dir
  zrun merge train.cfg --lora-model-dir out/checkpoint-100   merge a checkpoint's adapter

The merged model is saved in output_dir/merged. 'zrun merge-lora' is the same command.
)";

constexpr const char* track_footer = R"(Examples:
  zrun track train.cfg                           send the log in output_dir to the config's trackers
  zrun track train.cfg --wandb-project my-runs   send the log of a run that had no tracker

Entries that a tracker already has are not sent again.
)";

constexpr const char* doctor_footer = R"(Examples:
  zrun doctor --quick
  mpirun -np 8 zrun doctor              also check the communication between 8 ranks
)";

// The config keys are too many to declare as options, so this takes the overrides out before CLI11 parses the
// rest.
class OverrideFilter {
 public:
  OverrideFilter(const CLI::App& app, std::span<const std::string> words) : words_(words) {
    for (const CLI::App* command : app.get_subcommands({})) {
      commands_.push_back(command);
      for (const CLI::Option* option : command->get_options()) {
        for (const std::string& name : option->get_lnames()) options_[name] = option->get_expected_min() > 0;
      }
    }
    while (!words_.empty()) sort_word(take_word());
  }

  std::vector<Override> overrides;
  std::vector<std::string> other_words;

 private:
  const std::string& take_word() { return std::exchange(words_, words_.subspan(1)).front(); }

  bool is_command(const std::string& word) const {
    return std::ranges::any_of(commands_, [&](const CLI::App* command) { return command->check_name(word); });
  }

  // A flag's value is optional, so the config file or a command may follow it directly.
  bool is_value_next(bool is_optional) const {
    if (words_.empty() || words_.front().starts_with("--")) return false;
    const std::string word = to_lower_ascii(words_.front());
    if (!is_optional || is_among(word, {"true", "false", "yes", "no", "on", "off", "1", "0", "auto"})) {
      return true;
    }
    return has_config_ && !word.starts_with('-') && !is_command(word);
  }

  void sort_word(const std::string& word) {
    if (!word.starts_with("--") || word == "--") {
      has_config_ |= !is_command(word);
      return other_words.push_back(word);
    }
    const size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    std::string key = name.substr(2);
    std::ranges::replace(key, '-', '_');
    const std::optional<ValueType> type = type_of_key(key);
    const auto is_flag = [](std::optional<ValueType> candidate) {
      return candidate == ValueType::flag || candidate == ValueType::flag_or_auto ||
             candidate == ValueType::any;
    };
    std::string option_name = key;
    std::ranges::replace(option_name, '_', '-');
    if (const auto option = options_.find(option_name);
        option != options_.end() && find_config_key(key) == nullptr) {
      other_words.push_back("--" + option_name + word.substr(name.size()));
      if (equals == std::string::npos && option->second && is_value_next(false)) {
        other_words.push_back(take_word());
      }
    } else if (equals != std::string::npos) {
      overrides.push_back({key, word.substr(equals + 1)});
    } else if (key.starts_with("no_") && is_flag(type_of_key(key.substr(3)))) {
      overrides.push_back({key.substr(3), "false"});
    } else if (!type) {
      std::vector<std::string_view> known = known_key_names();
      for (const auto& entry : options_) known.push_back(entry.first);
      reject_unknown_key(key, std::move(known));
    } else if (is_value_next(is_flag(type))) {
      overrides.push_back({key, take_word()});
    } else if (is_flag(type)) {
      overrides.push_back({key, "true"});
    } else {
      throw InputError("{0} needs a value; write {0} VALUE", name);
    }
  }

  std::span<const std::string> words_;
  std::vector<const CLI::App*> commands_;
  std::map<std::string, bool> options_;  // Whether each option takes a value.
  bool has_config_ = false;
};

// Returns bytes per second, from 50GB/s or, as networks are sold, 400Gbit/s.
double parse_link_rate(std::string_view option, const std::string& text) {
  std::string size = text;
  for (const std::string_view ending : {"/s", "ps"}) {
    if (size.ends_with(ending)) size.resize(size.size() - ending.size());
  }
  if (size.ends_with("bit")) size.resize(size.size() - 2);
  const bool has_unit = size.ends_with('b') || size.ends_with('B');
  const int64_t count = has_unit ? parse_bytes(size).value_or(0) : 0;
  if (count == 0) {
    throw InputError("{} must be a rate such as 50GB/s or 400Gbit/s, not {}", option, in_quotes(text));
  }
  return static_cast<double>(count) / (size.ends_with('b') ? 8 : 1);
}

void add_model_options(CLI::App& command, ModelChoice& choice) {
  const auto set_folder = [&choice](const std::string& folder) { choice.folder = folder; };
  CLI::Option* folder =
      command
          .add_option_function<std::string>(
              "--model", set_folder, "A model, checkpoint or adapter (default: the final one in output_dir)")
          ->option_text("FOLDER");
  command.add_flag("--base", choice.wants_base, "Use base_model, without any training")->excludes(folder);
}

void add_generation_options(CLI::App& command, GenerateOptions& options) {
  add_repeated(command, "--prompt TEXT", options.prompts,
               "The text to respond to; may be repeated (default: standard input)");
  CLI::Option* chat = command.add_flag("--chat", options.is_chat,
                                       "Treat each prompt or input line as a user turn in one conversation");
  CLI::Option* system = add_value(command, "--system TEXT", options.system, "The system message");
  command.add_flag("--raw", options.is_raw, "Continue the prompt as plain text, without a template")
      ->excludes(chat)
      ->excludes(system);
  add_value(command, "--max-new-tokens N", options.max_new_tokens,
            "Maximum tokens in a response (default: 512)")
      ->check(in_range<int64_t>(1, max_micro_batch_tokens));
  add_value(command, "--temperature T", options.temperature,
            "0 is greedy decoding (default: 0, or 1 with --top-k or --top-p)")
      ->check(in_range(0.0, 1000.0));
  add_value(command, "--top-k N", options.top_k, "Sample from the N likeliest tokens; 0 means all")
      ->check(in_range<int64_t>(0, gibi));
  add_value(command, "--top-p P", options.top_p,
            "Sample from the likeliest tokens, up to this cumulative probability")
      ->check(in_range(0.0, 1.0));
  command.add_flag("--json", options.as_json,
                   "Print each response's exact text and token ids as a JSON line");
}

bool sets_key(const std::vector<Override>& overrides, std::string_view key) {
  return std::ranges::any_of(overrides,
                             [&](const Override& flag) { return flag.key == key && !flag.value.empty(); });
}

}  // namespace

ZrunArguments parse_zrun_arguments(const std::vector<std::string>& words) {
  ZrunArguments arguments;
  std::string config;
  std::optional<double> tflops;
  std::optional<std::string> link;
  std::optional<std::string> host_link;

  CLI::App app("Train a language model with ZeRO sharding", "zrun");
  describe_command(app, "COMMAND CONFIG", overview_footer).require_subcommand(0, 1);
  const auto add_config = [&](CLI::App& command) {
    command.add_option("CONFIG", config, "A YAML file; docs/configuration.md lists its keys");
  };
  const auto add_command = [&](Command which, const char* name, const char* description, const char* footer) {
    CLI::App* command =
        app.add_subcommand(name, description)->callback([&, which] { arguments.command = which; });
    if (which != Command::doctor) add_config(*command);
    return &describe_command(*command, which == Command::doctor ? "" : "CONFIG", footer);
  };
  add_config(app);
  add_command(Command::train, "train", "Train or fine-tune a model", train_footer);

  CLI::App* plan = add_command(
      Command::plan, "plan", "Show the memory, disk space and network traffic that a run needs", plan_footer);
  add_value(*plan, "--ranks N", arguments.ranks,
            "Number of ranks to plan for (default: 1, or the launcher's number)")
      ->check(in_range(1, 1 << 20));
  add_value(*plan, "--ranks-per-host N", arguments.ranks_per_host,
            "Ranks on each host (default: 8 on GPUs, and all on CPUs)")
      ->check(in_range(1, 1 << 20));
  CLI::Option* compute =
      add_value(*plan, "--tflops N", tflops, "Sustained TFLOP/s per rank, to estimate the step time")
          ->check(in_range(1e-6, 1e6));
  add_value(*plan, "--link RATE", link,
            "Network speed per rank for that estimate, such as 50GB/s or 400Gbit/s")
      ->needs(compute);
  add_value(*plan, "--host-link RATE", host_link,
            "Speed per rank within a host, such as NVLink's (default: that of --link)")
      ->needs(compute);
  plan->add_flag("--json", arguments.json, "Print the plan as JSON");

  CLI::App* probe = add_command(Command::probe, "probe",
                                "Measure speed and memory at increasing micro-batch sizes", probe_footer);
  add_value(*probe, "--sizes LIST", arguments.sizes,
            "Micro-batch sizes to try, such as 4,8,12 (default: powers of 2 up to 64)")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(in_range<int64_t>(1, max_micro_batch_tokens));
  // This is a config key, and is declared only so that the help shows it.
  for (CLI::App* command : {plan, probe}) {
    command->add_option("--memory", "Memory per rank, such as 80GiB (default: what is free on this machine)")
        ->option_text("SIZE");
  }

  CLI::App* preview =
      add_command(Command::preview, "preview",
                  "Print the training samples and mark the tokens that count in the loss", preview_footer);
  add_value(*preview, "--limit N", arguments.limit, "Print only the first N samples")
      ->check(in_range<int64_t>(0, 1'000'000'000'000));
  preview->add_flag("--json", arguments.json, "Print input_ids and labels as JSON Lines");

  CLI::App* evaluate = add_command(Command::evaluate, "evaluate",
                                   "Measure a model's loss on the validation data", evaluate_footer);
  add_model_options(*evaluate, arguments.model);
  evaluate->add_flag("--training-data", arguments.includes_training_data,
                     "Also measure the loss on the training data");
  evaluate->add_flag("--json", arguments.json, "Print the figures as JSON");

  CLI::App* generate =
      add_command(Command::generate, "generate", "Generate a response to a prompt, or chat", generate_footer)
          ->alias("inference");
  add_model_options(*generate, arguments.model);
  add_generation_options(*generate, arguments.generation);

  add_command(Command::merge, "merge", "Merge a LoRA adapter into its base model", merge_footer)
      ->alias("merge-lora");
  add_command(Command::track, "track", "Send a run's log to Weights & Biases or MLflow", track_footer);
  add_command(Command::doctor, "doctor", "Check and benchmark this machine's GPUs or CPU; takes no CONFIG",
              doctor_footer)
      ->add_flag("--quick", arguments.quick, "Check only a few small cases of each kernel");

  OverrideFilter filter(app, words);
  if (std::optional<std::string> text = parse_words(app, filter.other_words)) {
    return {.command = Command::print_text, .text = std::move(*text)};
  }
  arguments.overrides = std::move(filter.overrides);
  arguments.model.names_base_model = sets_key(arguments.overrides, "base_model");
  arguments.model.names_lora_model_dir = sets_key(arguments.overrides, "lora_model_dir");
  if (tflops) {
    Rates& rates = arguments.rates.emplace(Rates{*tflops * 1e12});
    if (link) rates.link_bytes = parse_link_rate("--link", *link);
    rates.host_link_bytes = host_link ? parse_link_rate("--host-link", *host_link) : rates.link_bytes;
  }
  if (arguments.command == Command::doctor) {
    if (config.empty() && arguments.overrides.empty()) return arguments;
    throw InputError("'zrun doctor' takes no config file and no config keys; see zrun doctor --help");
  }
  // The only word may be a config file that has the name of the default command.
  if (config.empty() && app.got_subcommand("train") && std::filesystem::is_regular_file("train")) {
    config = "train";
  }
  if (config.empty()) throw InputError("no config file given; run 'zrun train.cfg', or see zrun --help");
  arguments.config = config;
  return arguments;
}

}  // namespace zrun
