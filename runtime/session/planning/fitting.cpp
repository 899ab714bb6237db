#include "runtime/session/planning/fitting.h"

#include <fmt/ranges.h>

namespace zrun {
namespace {

struct Change {
  std::string flag;
  void (*apply)(Config&);
  int cost;  // Orders the changes. Those that do not alter the result come first.
  std::string_view price;
};

// Shorter samples are better served by a smaller micro-batch.
bool has_samples_to_tile(const RunShape& shape) {
  const int64_t tokens = shape.config.data.sequence_len;
  return Tiling{.enabled = true}.rows(shape.device, tokens) < tokens;
}

// A later change of the same key replaces an earlier one.
std::vector<Change> possible_changes(const RunShape& shape, bool several_ranks) {
  const Config& now = shape.config;
  const bool on_gpu = shape.device == DeviceKind::cuda;
  const std::string_view rounding = "coarser rounding";
  const std::string_view copies = "copies to the host";
  std::vector<Change> changes;
  const auto offer = [&](bool possible, Change change) {
    if (possible) changes.push_back(std::move(change));
  };
  offer(now.sharding.zero_stage < 2,
        {"--zero_stage=2", [](Config& c) { c.sharding.zero_stage = 2; }, 2, "more traffic"});
  offer(now.sharding.zero_stage < 3 && several_ranks,
        {"--zero_stage=3", [](Config& c) { c.sharding.zero_stage = 3; }, 4, "more traffic"});
  offer(
      shape.sharding().keeps_host_copy(),
      {"--hybrid_sharding=false", [](Config& c) { c.sharding.hybrid_sharding = false; }, 2, "more traffic"});
  offer(now.saving.save_from_copy,
        {"--save_from_copy=false", [](Config& c) { c.saving.save_from_copy = false; }, 2,
         "waits for the disk"});
  offer(!now.model.gradient_checkpointing,
        {"--gradient_checkpointing=true", [](Config& c) { c.model.gradient_checkpointing = true; }, 5,
         "a third more compute"});
  offer(!now.model.is_tiled() && has_samples_to_tile(shape),
        {"--tiled_mlp=true", [](Config& c) { c.model.tiled_mlp = true; }, 5, "recomputes the MLP"});
  offer(on_gpu && !now.model.activation_offloading,
        {"--activation_offloading=true", [](Config& c) { c.model.activation_offloading = true; }, 3, copies});
  offer(on_gpu && !now.model.layer_offloading && !shape.model->parameters.layout.frozen_parameters().empty(),
        {"--layer_offloading=true", [](Config& c) { c.model.layer_offloading = true; }, 6, copies});
  offer(on_gpu && !now.sharding.offload_optimizer,
        {"--offload_optimizer=true", [](Config& c) { c.sharding.offload_optimizer = true; }, 7, copies});
  offer(now.sharding.offload_optimizer,
        {"--offload_optimizer=false", [](Config& c) { c.sharding.offload_optimizer = false; }, 1, ""});
  offer(
      now.state_type() == DType::f32,
      {"--optimizer_state=bf16", [](Config& c) { c.sharding.optimizer_state = DType::bf16; }, 13, rounding});
  offer(
      now.state_type() != DType::int8,
      {"--optimizer_state=int8", [](Config& c) { c.sharding.optimizer_state = DType::int8; }, 16, rounding});
  offer(now.sharding.gradient_dtype == DType::f32,
        {"--gradient_dtype=bf16", [](Config& c) { c.sharding.gradient_dtype = DType::bf16; }, 14, rounding});
  offer(!now.model.bf16, {"--bf16=true", [](Config& c) { c.model.bf16 = true; }, 20, rounding});
  return changes;
}

bool fits(const RunShape& shape, const Capacity& capacity) {
  return capacity.fit(shape.footprint()) == Fit::yes;
}

// Halves the micro-batch until the run fits. The global batch size stays the same.
bool shrink_to_fit(RunShape& shape, const Capacity& capacity) {
  shape.config.batch.global_batch_size = shape.config.samples_in_step(shape.ranks);
  while (!fits(shape, capacity)) {
    if (shape.config.batch.micro_batch_size == 1) return false;
    shape.config.batch.micro_batch_size /= 2;
  }
  return true;
}

struct Candidate {
  unsigned changes = 0;  // One bit for each change.
  int cost = 0;
  Remedy remedy;
};

std::optional<Candidate> try_changes(RunShape shape, const Capacity& capacity,
                                     std::span<const Change> changes, unsigned chosen) {
  const int64_t micro_batch_size = shape.config.batch.micro_batch_size;
  Candidate candidate{.changes = chosen, .remedy = {.ranks = shape.ranks}};
  Remedy& remedy = candidate.remedy;
  for (size_t i = 0; i < changes.size(); ++i) {
    if ((chosen >> i & 1U) == 0) continue;
    changes[i].apply(shape.config);
    candidate.cost += changes[i].cost;
    remedy.flags.push_back(changes[i].flag);
    if (!changes[i].price.empty() && std::ranges::count(remedy.costs, changes[i].price) == 0) {
      remedy.costs.push_back(changes[i].price);
    }
  }
  const bool had_global_batch_size = shape.config.batch.global_batch_size.has_value();
  if (!shrink_to_fit(shape, capacity)) return std::nullopt;
  if (shape.config.batch.micro_batch_size < micro_batch_size) {
    remedy.flags.push_back(fmt::format("--micro_batch_size={}", shape.config.batch.micro_batch_size));
    if (!had_global_batch_size) {
      remedy.flags.push_back(
          fmt::format("--global_batch_size={}", shape.config.samples_in_step(shape.ranks)));
    }
    remedy.costs.emplace_back("smaller matmuls");
    ++candidate.cost;
  }
  remedy.device_bytes = shape.footprint().device_bytes();
  return candidate;
}

// Subsets come before their supersets, so a set is tried only if no part of it fits.
std::vector<Remedy> cheapest_remedies(const RunShape& shape, const Capacity& capacity,
                                      std::span<const Change> changes) {
  std::vector<Candidate> found;
  for (unsigned chosen = 0; chosen < 1U << changes.size(); ++chosen) {
    const auto is_part = [&](const Candidate& other) { return (other.changes & chosen) == other.changes; };
    if (std::ranges::any_of(found, is_part)) continue;
    if (auto candidate = try_changes(shape, capacity, changes, chosen)) {
      found.push_back(std::move(*candidate));
    }
  }
  std::ranges::stable_sort(found, {}, &Candidate::cost);
  std::vector<Remedy> remedies;
  for (Candidate& candidate : std::span(found).first(std::min<size_t>(found.size(), 3))) {
    remedies.push_back(std::move(candidate.remedy));
  }
  return remedies;
}

// Each added rank has as much memory as the present ones, and the batch size and precision stay the same.
std::optional<Remedy> with_more_ranks(RunShape shape, const Capacity& capacity) {
  constexpr int most_ranks = 4096;
  const bool had_global_batch_size = shape.config.batch.global_batch_size.has_value();
  const int64_t rows = shape.config.samples_in_step(shape.ranks);
  shape.config.batch.global_batch_size = rows;
  std::vector<Change> changes = possible_changes(shape, true);
  std::erase_if(changes, [](const Change& change) { return change.cost > 5; });
  const auto all_fit = [&] {
    return try_changes(shape, capacity, changes, (1U << changes.size()) - 1).has_value();
  };
  if (all_fit()) return std::nullopt;
  // More memory means more hosts, which cannot share any.
  if (shape.device == DeviceKind::cpu) shape.hosts = Hosts::of_size(shape.sharding().hosts().largest());
  while ((shape.ranks *= 2) <= most_ranks) {
    if (!all_fit()) continue;
    Remedy remedy = cheapest_remedies(shape, capacity, changes).front();
    if (!had_global_batch_size) remedy.flags.push_back(fmt::format("--global_batch_size={}", rows));
    return remedy;
  }
  return std::nullopt;
}

}  // namespace

int64_t choose_micro_batch_size(RunShape& chosen, const Capacity& capacity) {
  RunShape shape = chosen;
  // Larger micro-batches than these are hardly faster, and would only make steps fewer.
  const int64_t enough_tokens = shape.device == DeviceKind::cpu ? 4 * kibi : 16 * kibi;
  const std::optional<int64_t> global = shape.config.batch.global_batch_size;
  int64_t& size = shape.config.batch.micro_batch_size;
  size = static_cast<int64_t>(
      std::bit_floor<uint64_t>(std::max<int64_t>(enough_tokens / shape.config.data.sequence_len, 1)));
  while (size > 1 && !fits(shape, capacity)) size /= 2;
  if (!shape.config.model.tiled_mlp && has_samples_to_tile(shape) && !fits(shape, capacity)) {
    shape.config.model.tiled_mlp = true;
    if (capacity.fit(shape.footprint()) != Fit::no) chosen.config.model.tiled_mlp = true;
  }
  if (!global) return size;
  // Use as few accumulation rounds as that size allows, and fill them evenly.
  const int64_t own_rows = ceil_div(*global, shape.ranks);
  return ceil_div(own_rows, ceil_div(own_rows, size));
}

std::string Remedy::describe(int present_ranks) const {
  std::vector<std::string> words = flags;
  if (ranks != present_ranks) {
    words.insert(words.begin(), fmt::format("{} ranks with this much memory each{}", format_count(ranks),
                                            flags.empty() ? "" : ", and"));
  }
  return fmt::format("{}  ({}{}{})", fmt::join(words, " "), format_bytes(device_bytes),
                     costs.empty() ? "" : "; ", fmt::join(costs, ", "));
}

std::vector<Remedy> find_remedies(const RunShape& shape, const Capacity& capacity) {
  std::vector<Remedy> remedies = cheapest_remedies(shape, capacity, possible_changes(shape, shape.ranks > 1));
  if (auto larger = with_more_ranks(shape, capacity)) remedies.push_back(std::move(*larger));
  return remedies;
}

std::vector<std::string> advice_lines(const RunShape& shape, const Capacity& capacity,
                                      std::span<const Remedy> remedies) {
  std::vector<std::string> lines{
      remedies.empty() ? "No setting makes it fit; lower sequence_len, or choose a smaller model."
                       : "Each of these would fit, as might a lower sequence_len:"};
  for (const Remedy& remedy : remedies) lines.push_back("  " + remedy.describe(shape.ranks));
  if (shape.config.sharding.deepspeed && !remedies.empty()) {
    lines.push_back(fmt::format(R"(Where {} sets a batch size or bf16, write "auto" there.)",
                                shape.config.sharding.deepspeed->string()));
  }
  if (capacity.device && capacity.device->is_shared) {
    lines.emplace_back("Fewer ranks on a host would leave more memory for each.");
  }
  if (!shape.config.hardware.memory) {
    lines.emplace_back("If the measured limit is wrong, set it with --memory=SIZE.");
  }
  return lines;
}

void require_fit(const RunShape& shape, const Capacity& capacity, const Notify& notify) {
  const Footprint footprint = shape.footprint();
  const Fit fit = capacity.fit(footprint);
  if (fit == Fit::tight) {
    notify(warning("memory is tight: {}; 'zrun plan' lists ways to need less", capacity.compare(footprint)));
  }
  if (fit != Fit::no) return;
  throw InputError("out of memory: {}. {}", capacity.compare(footprint),
                   fmt::join(advice_lines(shape, capacity, find_remedies(shape, capacity)), "\n"));
}

}  // namespace zrun
