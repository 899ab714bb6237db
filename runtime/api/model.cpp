#include "checkpoint/model_files.h"
#include "comm/every_rank.h"
#include "data/tokenizer/tokenizer_folder.h"
#include "model/hf_config.h"
#include "runtime/api/arguments.h"
#include "runtime/api/weighted_log_probs.h"
#include "runtime/session/shared_lists.h"

namespace zrun {
namespace {

// The trainer's code finds and checks the model, so the options become the config that would say the same.
Config config_for(const Path& base_model, const ModelOptions& options) {
  Config config{.model = {.base_model = base_model,
                          .reinit_weights = options.reinit_weights,
                          .bf16 = options.optimizer.weights == Precision::bf16},
                .data = {.sequence_len = options.sequence_len}};
  if (!options.lora) return config;
  const LoraOptions& lora = *options.lora;
  // No dropout, because log_probs and backward must compute the same function.
  config.adapter = {.enabled = true, .dropout = 0};
  if (!lora.adapter.empty()) {
    config.adapter.model_dir = lora.adapter;
    return config;
  }
  config.adapter.rank = lora.rank;
  config.adapter.alpha = lora.alpha;
  config.adapter.targets_linear = lora.target_modules.empty();
  config.adapter.target_modules = lora.target_modules;
  return config;
}

ReplicaOptions replica_options_for(const ModelOptions& options, const Config& config,
                                   std::optional<int> gpu) {
  constexpr int64_t micro_batches_in_pass = 256;  // A call with more makes several passes.
  EngineOptions engine = engine_options_for(options.optimizer, gpu);
  engine.micro_batches = micro_batches_in_pass;
  engine.weight_type = config.trained_type();
  engine.frozen_type = config.model.weight_type();
  const int64_t samples =
      std::max(options.micro_batch_size, ceil_div(options.sampling_batch_size, options.sequence_len));
  return {engine,
          {.type = config.model.weight_type(),
           .samples = samples,
           .longest_sample = options.sequence_len,
           .recompute = options.gradient_checkpointing,
           .device = engine.device,
           .packed_samples = samples * options.sequence_len,
           .weighs_targets = true,
           .sampled_sequences = options.sampling_batch_size}};
}

// Makes checkpoints record which model this is, and refuse to load into another.
void identify_run(const TunedModel& model, const WeightSource& source, LibraryCheckpoints& checkpoints) {
  const ModelIdentity identity{arithmetic_settings(model.spec), adapter_settings(model.spec, source)};
  Settings settings{{std::string(base_weights_setting), source.base_digest}};
  if (model.spec.lora) settings["lora_model_dir"] = source.adapter_digest;
  settings.insert(identity.model.begin(), identity.model.end());
  settings.insert(identity.adapter.begin(), identity.adapter.end());
  settings.merge(checkpoints.settings);
  checkpoints.settings = std::move(settings);
  checkpoints.companion_files = model.companion_files;
  checkpoints.require_same_model = [identity](const SavedState& saved) {
    require_same_meaning(identity, saved);
  };
}

std::unique_ptr<detail::ModelState> start_model(detail::JobState& job, const Path& base_model,
                                                const ModelOptions& options) {
  JobControl& ranks = *job.control;
  job.finish_active_engine();
  on_every_rank(ranks, [&] { require_model_options(options); });
  const Config config = config_for(base_model, options);
  auto model = std::make_unique<detail::ModelState>(options);
  auto state = std::make_unique<detail::OptimizerState>(job);
  state->gpu = gpu_for(options.optimizer, job);

  Feedback feedback(job.notify);
  const ModelOrigin origin = ModelOrigin::find(base_model, ranks, feedback);
  on_every_rank(ranks, [&] {
    state->model = std::make_unique<TunedModel>(describe_tuned_model(config, origin.folder(), job.notify));
    model->stop_tokens = stop_token_ids({origin.folder(), &state->model->companion_files});
  });
  TunedModel& tuned = *state->model;
  const auto replica_options = [&] { return replica_options_for(options, config, state->gpu); };
  require_same_model(
      tuned.parameters.layout, replica_options().engine,
      fmt::format("{} {} {} {} {} {} {}", options.sequence_len, options.micro_batch_size,
                  options.sampling_batch_size, options.reinit_weights, config.adapter.model_dir.has_value(),
                  tuned.spec.lora ? tuned.spec.lora->scale : 0,
                  read_file(local_files(), origin.folder() / config_name, gibi)),
      ranks);
  const WeightSource source = open_weight_source(config, {}, origin, tuned, ranks, feedback);

  ReplicaOptions sizes = replica_options();
  // Gradients that the caller adds itself must be summed in the order of the ranks.
  if (const Hosts hosts = find_hosts(ranks); hosts.are_consecutive()) sizes.engine.hosts = hosts;
  const Sharding sharding{&tuned.parameters.layout, sizes.engine, ranks.rank(), ranks.ranks()};
  state->hardware =
      std::make_unique<Hardware>(HardwareOptions{.collectives = collective_calls(sharding),
                                                 .hosts = sizes.engine.hosts,
                                                 .threads = options.optimizer.threads,
                                                 .timeout = job.timeout,
                                                 .decoder = &tuned.spec,
                                                 .decoder_type = sizes.decoder.type,
                                                 .decoder_samples = options.sampling_batch_size > 0},
                                 state->gpu, ranks, job.notify);
  state->hardware->map_shared_memory(
      plan_memory(tuned.spec, tuned.parameters, sizes, ranks.rank(), ranks.ranks()).total_shared_bytes());
  state->start(options.optimizer,
               "lower sequence_len, micro_batch_size or sampling_batch_size, or use gradient_checkpointing, "
               "LoRA, more ranks or a higher stage",
               [&] { return std::make_unique<Session>(*state->hardware, tuned, sizes); });
  on_every_rank(ranks, [&] { identify_run(tuned, source, *state->checkpoints); });
  state->session->open(source);
  model->optimizer = std::make_unique<Optimizer>(std::move(state));
  return model;
}

Tokenizer& tokenizer_of(detail::ModelState& model) {
  if (!model.tokenizer) model.tokenizer.emplace(TokenizerFiles::read(model.shared().model->folder));
  return *model.tokenizer;
}

void agree_on_sequences(const detail::ModelState& model, std::string_view call,
                        const std::vector<Sequence>& sequences, const TokenValues* weights) {
  std::string arguments;
  on_every_rank(model.job(), [&] {
    model.shared().require_all_weights();
    require_sequences(model, sequences);
    if (weights != nullptr) require_token_weights(sequences, *weights);
    for (size_t index = 0; index < sequences.size(); ++index) {
      append_list(arguments, sequences[index].prompt);
      append_list(arguments, sequences[index].response);
      if (weights != nullptr) append_list(arguments, (*weights)[index]);
    }
  });
  require_same_arguments(call, arguments, model.job());
}

void agree_on_prompts(const detail::ModelState& model, const std::vector<Tokens>& prompts,
                      const SampleOptions& options) {
  std::string arguments;
  on_every_rank(model.job(), [&] {
    model.shared().require_all_weights();
    require_sampling(model, prompts, options);
    arguments = fmt::format("{} {} {} {} ", options.max_new_tokens, options.temperature, options.top_k,
                            options.top_p);
    append_list(arguments, options.stop_tokens.value_or(model.stop_tokens));
    for (const Tokens& prompt : prompts) append_list(arguments, prompt);
  });
  require_same_arguments("sample", arguments, model.job());
}

}  // namespace

Model::Model(Job& job, const Path& base_model, const ModelOptions& options)
    : state_(start_model(job.state(), base_model, options)) {}

Model::~Model() = default;

Optimizer& Model::optimizer() const { return *state_->optimizer; }

Tokens Model::encode(std::string_view text, bool add_special_tokens) const {
  if (const std::optional<size_t> offset = find_invalid_utf8(text)) {
    throw InputError("{} is not UTF-8 at byte {}; convert it", in_quotes(text), *offset);
  }
  Tokenizer& tokenizer = tokenizer_of(*state_);
  Tokens tokens = add_special_tokens ? tokenizer.prefix() : Tokens{};
  tokenizer.encode(text, tokens);
  if (add_special_tokens) tokens.insert(tokens.end(), tokenizer.suffix().begin(), tokenizer.suffix().end());
  return tokens;
}

std::string Model::decode(const Tokens& tokens) const {
  const Tokenizer& tokenizer = tokenizer_of(*state_);
  std::string text;
  for (const int32_t token : tokens) text += tokenizer.spelling(token);
  return text;
}

TokenValues Model::log_probs(const std::vector<Sequence>& sequences) {
  agree_on_sequences(*state_, "log_probs", sequences, nullptr);
  const WeightedLogProbs objective(sequences, nullptr, state_->micro_batch_tokens());
  return objective.by_sequence(state_->shared().enter().log_probs(objective));
}

void Model::backward(const std::vector<Sequence>& sequences, const TokenValues& weights) {
  agree_on_sequences(*state_, "backward", sequences, &weights);
  state_->shared().enter().backward(WeightedLogProbs(sequences, &weights, state_->micro_batch_tokens()));
}

std::vector<Sequence> Model::sample(const std::vector<Tokens>& prompts, const SampleOptions& options) {
  agree_on_prompts(*state_, prompts, options);
  const bool is_random = options.temperature > 0;
  if (is_random) state_->shared().checkpoints->mark_unsaved();  // Checkpoints count these calls.
  std::vector<Tokens> responses = state_->shared().enter().sample(
      {.prompts = prompts,
       .batch_size = state_->options.sampling_batch_size,
       .settings = {state_->micro_batch_tokens(), options.max_new_tokens,
                    options.stop_tokens.value_or(state_->stop_tokens)},
       .filter = token_filter(options.temperature, options.top_k, options.top_p),
       .is_random = is_random});

  std::vector<Sequence> sequences;
  for (size_t index = 0; index < prompts.size(); ++index) {
    if (responses[index].back() < 0) {
      throw SharedError(ExitStatus::failed,
                        "the logits after prompt {} are not finite, so the weights have diverged; "
                        "load an earlier checkpoint, and lower the learning rate",
                        index);
    }
    sequences.push_back({prompts[index], std::move(responses[index])});
  }
  return sequences;
}

}  // namespace zrun
