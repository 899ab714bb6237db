#include "cli/plan/plan.h"

#include "compute/cuda/gpu.h"
#include "core/file_operations.h"
#include "runtime/session/checkpoints/checkpoint_store.h"
#include "runtime/session/inputs/tuned_model.h"
#include "runtime/session/planning/fitting.h"
#include "runtime/train/publishing/hub_budget.h"
#include "runtime/train/publishing/publisher.h"
#include "runtime/train/setup/step_plan.h"

namespace zrun {
namespace {

constexpr std::array<std::pair<MemoryUse, const char*>, 5> memory_columns{
    {{MemoryUse::weights, "weights"},
     {MemoryUse::gradients, "gradients"},
     {MemoryUse::optimizer_state, "state"},
     {MemoryUse::activations, "activations"},
     {MemoryUse::buffers, "buffers"}}};

// Groups consecutive ranks that need the same memory.
std::vector<Range> group_ranks(const RunShape& shape) {
  std::vector<Range> groups;
  for (int first = 0; first < shape.ranks; first = static_cast<int>(groups.back().end)) {
    const auto later = std::views::iota(first, shape.ranks);
    const Footprint own = shape.footprint(first);
    const auto end =
        std::ranges::partition_point(later, [&](int rank) { return shape.footprint(rank) == own; });
    groups.push_back({first, first + (end - later.begin())});
  }
  return groups;
}

class Planner {
 public:
  Planner(RunShape shape, Capacity capacity) : shape_(std::move(shape)), capacity_(std::move(capacity)) {}

  PlanReport report(const std::optional<Rates>& rates) {
    describe_run();
    describe_memory();
    const ResultSizes sizes =
        result_sizes(shape_.sharding(), shape_.model->companion_files, shape_.config.saving.save_only_model);
    describe_disk(sizes);
    if (!shape_.config.publishing.hub_model_id.empty()) describe_hub(sizes);
    describe_traffic();
    if (rates) describe_estimates(*rates);
    describe_fit();
    return {std::move(text_), std::move(json_)};
  }

 private:
  template <class... Args>
  void line(std::string_view label, fmt::format_string<Args...> format, Args&&... args) {
    text_ +=
        fmt::format("{:<9}{}\n", label, printable_line(fmt::format(format, std::forward<Args>(args)...)));
  }

  void describe_run() {
    const Config& config = shape_.config;
    const DecoderParameters& model = shape_.model->parameters;
    const int64_t trained = shape_.model->parameters.layout.parameter_count();
    const bool on_gpu = shape_.device == DeviceKind::cuda;
    const int64_t idle = (shape_.rounds() * shape_.ranks) - shape_.micro_batches();
    json_["parameters"] = model.model_parameter_count();
    json_["trained_parameters"] = trained;
    json_["tensors"] = model.model_tensors.size();
    json_["ranks"] = shape_.ranks;
    json_["device"] = on_gpu ? "cuda" : "cpu";
    json_["zero_stage"] = config.sharding.zero_stage;
    json_["micro_batch_size"] = config.batch.micro_batch_size;
    json_["tiled_mlp"] = config.model.is_tiled();
    json_["global_batch_size"] = config.samples_in_step(shape_.ranks);
    json_["rounds"] = shape_.rounds();
    json_["idle_ranks_in_last_round"] = idle;
    line("model", "{}: {} in {}", config.model.base_model.string(),
         format_count(model.model_parameter_count(), "parameter"),
         format_count(std::ssize(model.model_tensors), "tensor"));
    if (config.adapter.enabled) line("adapter", "LoRA, with {} in fp32", format_count(trained, "parameter"));
    if (const std::optional<QuantizationSpec>& quantization = shape_.model->spec.quantization) {
      json_["quantization"] = type_name(quantization->type);
      line("base", "{}", shape_.model->describe_storage(config.model.weight_type()));
    }
    if (!shape_.model->spec.unfrozen.empty()) line("unfrozen", "{}", format_count(trained, "parameter"));
    line("ranks", "{} on {}", format_count(shape_.ranks),
         on_gpu ? "GPUs" : "CPUs (--device=cuda plans for GPUs)");
    line("engine", "ZeRO stage {}; {} weights, {} gradients, {} optimizer state", config.sharding.zero_stage,
         type_name(config.model.weight_type()), type_name(config.sharding.gradient_dtype),
         type_name(config.state_type()));
    line("step", "global batch size {}, micro-batch size {}{}, {}; up to {} per sample",
         format_count(config.samples_in_step(shape_.ranks)), config.batch.micro_batch_size,
         config.batch.chooses_micro_batch_size ? " (auto)" : "",
         format_count(shape_.rounds(), "accumulation step"), format_count(config.data.sequence_len, "token"));
    if (config.model.is_tiled()) {
      line("", "in tiles of {} (tiled_mlp)",
           format_count(shape_.replica_options().decoder.tile_rows(), "token"));
    }
    if (idle > 0) line("", "{} idle during the last accumulation step", format_count(idle, "rank"));
  }

  void describe_memory() {
    const Footprint largest = shape_.footprint();
    json_["peak_bytes"] = largest.device_bytes();
    json_["host_bytes"] = largest.host_bytes();
    json_["nccl_bytes"] = largest.nccl_bytes;
    const auto cell = [](std::string_view words) { return fmt::format("{:>12}", words); };
    std::string heading;
    for (const auto& [use, name] : memory_columns) {
      heading += cell(use == MemoryUse::optimizer_state ? "optimizer" : name);
    }
    line("memory", "{:<14}{}{}", "ranks", heading, cell("total"));
    for (const Range group : group_ranks(shape_)) {
      const Footprint own = shape_.footprint(static_cast<int>(group.begin));
      OrderedJson entry{{"first_rank", group.begin}, {"last_rank", group.end - 1}};
      std::string cells;
      for (const auto& [use, name] : memory_columns) {
        entry[fmt::format("{}_bytes", name)] = own.arena.bytes(use);
        cells += cell(format_bytes(own.arena.bytes(use)));
      }
      entry["offloaded_state_bytes"] = own.arena.pinned_bytes(MemoryUse::optimizer_state);
      entry["offloaded_activations_bytes"] = own.arena.pinned_bytes(MemoryUse::activations);
      entry["save_copy_bytes"] = own.save_copy_bytes;
      entry["peak_bytes"] = own.device_bytes();
      json_["memory"].push_back(entry);
      line("", "{:<14}{}{}",
           group.size() > 1 ? fmt::format("{}-{}", group.begin, group.end - 1) : std::to_string(group.begin),
           cells, cell(format_bytes(own.arena.total_bytes())));
    }
    if (const int64_t shared = largest.arena.total_shared_bytes(); shared > 0) {
      line("", "this assumes one host, whose ranks share {}; otherwise pass --ranks-per-host",
           format_bytes(shared));
    }
    if (largest.host_only_bytes() == 0) return;
    line("host",
         "each rank also needs host memory: up to {} for optimizer state, {} for activations and {} for "
         "saving",
         format_bytes(largest.arena.pinned_bytes(MemoryUse::optimizer_state)),
         format_bytes(largest.arena.pinned_bytes(MemoryUse::activations)),
         format_bytes(largest.save_copy_bytes));
  }

  // Without max_steps and save_steps, the number of checkpoints may depend on the data.
  std::optional<int64_t> checkpoints_written() const {
    const Config& config = shape_.config;
    if (config.saving.save_strategy == SaveStrategy::never) return 0;
    if (config.saving.save_strategy == SaveStrategy::best) return std::nullopt;
    if (config.saving.save_steps && config.saving.save_strategy != SaveStrategy::epoch) {
      if (config.batch.max_steps) {
        return ceil_div(*config.batch.max_steps, StepPlan(config, 1, 1).save_interval());
      }
      if (*config.saving.save_steps < 1) {
        return static_cast<int64_t>(std::ceil(std::min(1 / *config.saving.save_steps, 1e12)));
      }
    } else if (!config.batch.max_steps) {
      return static_cast<int64_t>(std::ceil(std::min(config.batch.num_epochs, 1e12)));
    }
    return std::nullopt;
  }

  void describe_disk(const ResultSizes& sizes) {
    std::optional<int64_t> limit = shape_.config.saving.save_total_limit;
    std::optional<int64_t> written = checkpoints_written();
    // The best checkpoint may be an extra one, and is kept beside the newest.
    if (shape_.config.saves_best()) {
      if (written) ++*written;
      if (limit == 1) limit = 2;
    }
    if (!written && limit) written = *limit + 1;
    json_["checkpoint_bytes"] = sizes.checkpoint_bytes;
    json_["model_bytes"] = sizes.model_bytes;
    json_["disk_bytes"] = nullptr;
    line("disk", "{} per checkpoint, and {} for the final model", format_bytes(sizes.checkpoint_bytes),
         format_bytes(sizes.model_bytes));
    if (!written) {
      return line(
          "", "the number of checkpoints depends on the size of the data; set save_total_limit to limit it");
    }
    const int64_t most = sizes.most_bytes(*written, limit.value_or(*written));
    const std::optional<int64_t> available =
        shape_.config.hardware.memory ? std::nullopt
                                      : free_bytes_for(local_files(), shape_.config.saving.output_dir);
    json_["disk_bytes"] = most;
    line("", "at most {} in total{}", format_bytes(most),
         available
             ? fmt::format(", and {}{} is free", *available < most ? "ONLY " : "", format_bytes(*available))
             : "");
  }

  void describe_hub(const ResultSizes& sizes) {
    const Config& config = shape_.config;
    const StorageBudget budget(config, sizes.checkpoint_bytes, sizes.model_bytes);
    const std::optional<int64_t> saves = config.publishing.publishes_saves() ? checkpoints_written() : 0;
    const std::optional<int64_t> room = ask_for_room_on_hub(config);
    json_["hub_bytes"] = saves ? OrderedJson(budget.needed_bytes(*saves)) : OrderedJson();
    json_["hub_available_bytes"] = room ? OrderedJson(*room) : OrderedJson();
    line("hub", "{}", budget.forecast(saves, room));
  }

  void describe_traffic() {
    const StepTraffic traffic = traffic_of(shape_);
    const Hosts hosts = shape_.sharding().hosts();
    json_["hosts"] = hosts.count();
    json_["ranks_per_host"] = hosts.largest();
    json_["traffic_bytes"] = traffic.rank.total_bytes();
    json_["network_bytes_per_host"] = traffic.host.total_bytes();
    json_["reduction_calls_per_round"] = reduction_calls(shape_.sharding());
    json_["hybrid_sharding_offer"] = nullptr;
    const auto per_step = [](const Traffic& bytes) {
      return fmt::format("{} per step: {} of gradients and {} of weights", format_bytes(bytes.total_bytes()),
                         format_bytes(bytes.gradient_bytes), format_bytes(bytes.weight_bytes));
    };
    if (shape_.ranks > 1) line("traffic", "each rank sends {}", per_step(traffic.rank));
    if (hosts.count() == 1) return;
    line("network", "{}; the busiest host sends {}", describe(hosts), per_step(traffic.host));
    offer_hybrid_sharding(traffic.host.total_bytes());
  }

  void offer_hybrid_sharding(int64_t present_bytes) {
    RunShape hybrid = shape_;
    hybrid.config.sharding.hybrid_sharding = true;
    const int64_t bytes = traffic_of(hybrid).host.total_bytes();
    const Footprint footprint = hybrid.footprint();
    if (bytes >= present_bytes || capacity_.fit(footprint) != Fit::yes) return;
    json_["hybrid_sharding_offer"] = {{"network_bytes_per_host", bytes},
                                      {"peak_bytes", footprint.device_bytes()}};
    line("", "--hybrid_sharding=true would lower that to {}, and a rank would need {}", format_bytes(bytes),
         format_bytes(footprint.device_bytes()));
  }

  void describe_estimates(const Rates& rates) {
    line("estimate", "computed from the given speeds, not measured{}",
         rates.link_bytes ? "" : "; without --link, network traffic counts as free");
    line("", "{:>8}{:>12}{:>12}{:>12}{:>14}{:>9}", "ranks", "compute s", "traffic s", "step s", "tokens/s",
         "scaling");
    RunShape scaled = shape_;
    scaled.ranks = 1;
    const double alone = estimate_step(scaled, rates).tokens_per_second;
    for (;; scaled.ranks = std::min(2 * scaled.ranks, shape_.ranks)) {
      const Estimate step = estimate_step(scaled, rates);
      const double scaling = step.tokens_per_second / alone / step.ranks;
      json_["estimates"].push_back({{"ranks", step.ranks},
                                    {"compute_seconds", step.compute_s},
                                    {"traffic_seconds", step.traffic_s},
                                    {"step_seconds", step.step_s},
                                    {"tokens_per_second", step.tokens_per_second},
                                    {"scaling", scaling}});
      line("", "{:>8}{:>12.3g}{:>12.3g}{:>12.3g}{:>14}{:>8.0f}%", step.ranks, step.compute_s, step.traffic_s,
           step.step_s, format_count(std::llround(step.tokens_per_second)), 100 * scaling);
      if (scaled.ranks == shape_.ranks) return;
    }
  }

  void describe_fit() {
    const Footprint footprint = shape_.footprint();
    const Fit fit = capacity_.fit(footprint);
    json_["available_bytes"] = capacity_.device ? OrderedJson(capacity_.device->bytes) : OrderedJson();
    json_["fits"] = capacity_.device ? OrderedJson(fit != Fit::no) : OrderedJson();
    json_["remedies"] = OrderedJson::array();
    if (!capacity_.device) {
      return line("fits", "unknown: {}; set the limit with --memory", capacity_.compare(footprint));
    }
    line("fits", "{}: {}", std::array{"NO", "barely", "yes"}.at(static_cast<size_t>(fit)),
         capacity_.compare(footprint));
    if (fit == Fit::yes) return;
    const std::vector<Remedy> remedies = find_remedies(shape_, capacity_);
    for (const std::string& advice : advice_lines(shape_, capacity_, remedies)) line("", "{}", advice);
    for (const Remedy& remedy : remedies) {
      json_["remedies"].push_back(
          {{"ranks", remedy.ranks}, {"flags", remedy.flags}, {"peak_bytes", remedy.device_bytes}});
    }
  }

  RunShape shape_;
  Capacity capacity_;
  std::string text_;
  OrderedJson json_;
};

}  // namespace

PlanReport plan_run(const Config& config, int ranks, std::optional<int> ranks_per_host,
                    const std::optional<Rates>& rates, const Console& console) {
  Feedback feedback(console);
  config.show_messages(feedback.notify);
  if (!config.batch.global_batch_size && config.samples_in_step(1) > (int64_t{1} << 48) / ranks) {
    throw InputError("the global batch size would be over 2^48; lower gradient_accumulation_steps");
  }
  TunedModel model = describe_tuned_model(
      config, ModelOrigin::find(config.model.base_model, feedback).folder(), feedback.notify);
  if (!config.model.reinit_weights) model.untie_head_by_local_weights(feedback.notify);
  const bool on_gpu =
      config.hardware.device ? *config.hardware.device == DeviceKind::cuda : survey_gpus().usable();
  RunShape shape{&model, config, ranks, on_gpu ? DeviceKind::cuda : DeviceKind::cpu,
                 Hosts::of_size(ranks_per_host.value_or(on_gpu ? 8 : std::numeric_limits<int>::max()))};
  const Capacity capacity = expected_capacity(shape);
  if (config.batch.chooses_micro_batch_size) {
    shape.config.batch.micro_batch_size = choose_micro_batch_size(shape, capacity);
  }
  return Planner(shape, capacity).report(rates);
}

}  // namespace zrun
