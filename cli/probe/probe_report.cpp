#include "cli/probe/probe_report.h"

#include "checkpoint/output_folder.h"
#include "core/file_operations.h"
#include "core/host_name.h"
#include "core/json.h"

namespace zrun {
namespace {

// Averages over the updates after the warm-up.
struct ProbedSpeed {
  double step_s;
  double samples_per_second;
  double tokens_per_second;
  double run_hours;
};

ProbedSpeed speed_of(const ProbedSize& size) {
  const std::span<const ProbedUpdate> timed = std::span(size.updates).subspan(1);
  double seconds = 0;
  double samples = 0;
  double tokens = 0;
  for (const ProbedUpdate& update : timed) {
    seconds += update.seconds;
    samples += static_cast<double>(update.samples);
    tokens += static_cast<double>(update.tokens);
  }
  const double step_s = seconds / static_cast<double>(timed.size());
  return {step_s, samples / seconds, tokens / seconds, step_s * static_cast<double>(size.steps) / 3600};
}

// Only the last size can fail to fit, because the probe ends there.
std::span<const ProbedSize> sizes_that_fit(std::span<const ProbedSize> sizes) {
  return sizes.back().fits() ? sizes : sizes.first(sizes.size() - 1);
}

int64_t fastest_of(std::span<const ProbedSize> fitting) {
  const auto rate = [](const ProbedSize& size) { return speed_of(size).samples_per_second; };
  return std::ranges::max_element(fitting, {}, rate)->micro_batch_size;
}

std::string table_row(const ProbedSize& size) {
  if (!size.fits()) return fmt::format("{:>11}  {}", size.micro_batch_size, size.shortage);
  const ProbedSpeed speed = speed_of(size);
  return fmt::format("{:>11}{:>13}{:>10.3f}{:>11.2f}{:>10}{:>10.2f}", size.micro_batch_size,
                     format_bytes(size.updates.back().peak_bytes), speed.step_s, speed.samples_per_second,
                     format_count(size.steps), speed.run_hours);
}

OrderedJson describe_size(const ProbedSize& size) {
  OrderedJson entry{{"micro_batch_size", size.micro_batch_size},
                    {"global_batch_size", size.global_batch_size},
                    {"fits", size.fits()},
                    {"planned_bytes", size.planned_bytes}};
  if (!size.fits()) {
    entry["reason"] = size.shortage;
    return entry;
  }
  const ProbedSpeed speed = speed_of(size);
  entry.update({{"peak_bytes", size.updates.back().peak_bytes},
                {"first_step_seconds", size.updates.front().seconds},
                {"seconds_per_step", speed.step_s},
                {"samples_per_second", speed.samples_per_second},
                {"tokens_per_second", speed.tokens_per_second},
                {"steps", size.steps},
                {"hours", speed.run_hours}});
  return entry;
}

OrderedJson describe_evidence(const ProbedSize& size) {
  OrderedJson updates = OrderedJson::array();
  for (const ProbedUpdate& update : size.updates) {
    updates.push_back({{"update", updates.size() + 1},
                       {"warm_up", updates.empty()},
                       {"status", update.finite ? "ok" : "skipped"},
                       {"seconds", update.seconds},
                       {"samples", update.samples},
                       {"tokens", update.tokens},
                       {"loss", update.loss},
                       {"gradient_norm", update.gradient_norm},
                       {"gradients_finite", update.evidence.gradients_finite},
                       {"moments_finite", update.evidence.moments_finite},
                       {"tensors_with_nonzero_gradient", update.evidence.tensors_with_gradient},
                       {"allocated_bytes", update.allocated_bytes},
                       {"peak_bytes", update.peak_bytes}});
  }
  return {{"micro_batch_size", size.micro_batch_size},
          {"weights_finite", size.change.finite},
          {"largest_weight_change", size.change.largest},
          {"mean_weight_change", size.change.mean},
          {"updates", updates}};
}

OrderedJson describe_capacity(const RunSetup& setup, const std::string& device, const OrderedJson& sizes) {
  const Config& config = setup.config;
  const ModelLayout& layout = setup.model.parameters.layout;
  int64_t moment_bytes = 0;
  for (const Parameter& parameter : layout.parameters()) {
    moment_bytes += 2 * stored_bytes(config.state_type(), parameter.elements.size());
  }
  const std::optional<MemoryLimit>& room = setup.capacity.device;
  return {{"format_version", 1},
          {"environment",
           {{"zrun", ZRUN_VERSION},
            {"host", host_name()},
            {"device", device},
            {"ranks", setup.ranks},
            {"available_bytes", room ? OrderedJson(room->bytes) : OrderedJson()}}},
          {"base_model", config.model.base_model.string()},
          {"zero_stage", config.sharding.zero_stage},
          {"sequence_len", config.data.sequence_len},
          {"learning_rate", config.optimizer.learning_rate},
          {"gradient_checkpointing", config.model.gradient_checkpointing},
          {"activation_offloading", config.model.activation_offloading},
          {"offload_optimizer", config.sharding.offload_optimizer},
          {"parameters", layout.parameter_count()},
          {"tensors", layout.parameters().size()},
          {"parameter_type", type_name(config.trained_type())},
          {"parameter_bytes", stored_bytes(config.trained_type(), layout.parameter_count())},
          {"master_weights", setup.shape().sharding().has_master()},
          {"gradient_type", type_name(config.sharding.gradient_dtype)},
          {"moment_type", type_name(config.state_type())},
          {"moment_bytes", moment_bytes},
          {"sizes", sizes}};
}

}  // namespace

void ProbeReport::add(const ProbedSize& size) {
  if (sizes_.empty()) {
    print_(fmt::format("{:>11}{:>13}{:>10}{:>11}{:>10}{:>10}", "micro-batch", "peak memory", "s/step",
                       "samples/s", "steps", "hours"));
  }
  print_(table_row(size));
  sizes_.push_back(size);
  write_files();
}

void ProbeReport::write_files() const {
  const auto write = [&](const std::string& name, const OrderedJson& report) {
    const Path& folder = setup_.config.saving.output_dir;
    const std::string text = report.dump(2, ' ', false, OrderedJson::error_handler_t::replace) + "\n";
    OutputFolder(local_files(), folder).make_way_for(name, "{\n  \"format_version\": 1,\n");
    replace_file(local_files(), folder / name, text, folder / ("." + name));
  };
  OrderedJson results = OrderedJson::array();
  OrderedJson evidence = OrderedJson::array();
  for (const ProbedSize& size : sizes_) {
    results.push_back(describe_size(size));
    if (size.fits()) evidence.push_back(describe_evidence(size));
  }
  const std::span<const ProbedSize> fitting = sizes_that_fit(sizes_);
  write("batch_probe.json", {{"format_version", 1},
                             {"largest_that_fits",
                              fitting.empty() ? OrderedJson() : OrderedJson(fitting.back().micro_batch_size)},
                             {"largest_is_only_the_largest_tried", sizes_.back().fits()},
                             {"fastest", fitting.empty() ? OrderedJson() : OrderedJson(fastest_of(fitting))},
                             {"sizes", results}});
  write("capacity.json", describe_capacity(setup_, device_, evidence));
}

void ProbeReport::conclude(int64_t largest_useful_size) const {
  const std::span<const ProbedSize> fitting = sizes_that_fit(sizes_);
  if (fitting.empty()) {
    throw SystemError("no micro-batch size fits in memory; 'zrun plan' lists ways to save memory");
  }
  const int64_t largest = fitting.back().micro_batch_size;
  std::string caveat;
  if (sizes_.back().fits()) {
    caveat = fmt::format(", which is only the largest tried; {}",
                         largest >= largest_useful_size ? "a step has too few samples for a larger size"
                                                        : "try larger ones with --sizes");
  }
  print_(fmt::format("largest micro-batch size that fits: {}{}", largest, caveat));
  print_(fmt::format("fastest micro-batch size: {}", fastest_of(fitting)));
  print_(fmt::format("wrote batch_probe.json and capacity.json in {}",
                     setup_.config.saving.output_dir.string()));
}

}  // namespace zrun
