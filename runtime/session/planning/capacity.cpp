#include "runtime/session/planning/capacity.h"

#include "comm/every_rank.h"
#include "compute/cuda/gpu.h"
#include "core/host_name.h"
#include "core/json.h"
#include "runtime/session/planning/host_memory.h"

namespace zrun {
namespace {

// A margin for memory that the plan does not count. On a GPU that is CUDA itself, and the kernels that it
// loads at their first use.
int64_t margin_bytes(const MemoryLimit& limit, DeviceKind place) {
  return std::min(limit.bytes / 16, place == DeviceKind::cpu ? 256 * mebi : 2 * gibi);
}

Fit fit_in(const std::optional<MemoryLimit>& limit, int64_t bytes, DeviceKind place) {
  if (!limit || bytes <= limit->bytes - margin_bytes(*limit, place)) return Fit::yes;
  return bytes <= limit->bytes + limit->swap_bytes ? Fit::tight : Fit::no;
}

void keep_smaller(std::optional<MemoryLimit>& least, std::optional<MemoryLimit> other) {
  if (other && (!least || other->bytes < least->bytes)) least = std::move(other);
}

std::optional<MemoryLimit> host_limit(const std::vector<MemoryPool>& pools,
                                      const std::function<int64_t(const MemoryPool&)>& sharers) {
  std::optional<MemoryLimit> least;
  for (const MemoryPool& pool : pools) {
    const int64_t ranks = sharers(pool);
    const std::string shared = ranks > 1 ? fmt::format(" for each of its {} ranks", format_count(ranks)) : "";
    keep_smaller(least, MemoryLimit{pool.free_bytes / ranks, pool.swap_bytes / ranks,
                                    fmt::format("free {} {}{}",
                                                pool.is_container ? "under the container's limit on" : "on",
                                                host_name(), shared),
                                    ranks > 1});
  }
  return least;
}

std::optional<MemoryLimit> given_limit(const Config& config) {
  if (!config.hardware.memory) return std::nullopt;
  return MemoryLimit{*config.hardware.memory, 0, "--memory"};
}

MemoryLimit gpu_limit(int gpu) {
  return {std::max<int64_t>(gpu_memory(gpu).free_bytes - gpu_stream_bytes, 0), 0,
          fmt::format("free on GPU {} of {}, after the libraries' own buffers", gpu, host_name())};
}

std::optional<MemoryLimit> least_of_all_ranks(const std::optional<MemoryLimit>& own, JobControl& job) {
  const std::vector<uint8_t> said =
      Json::to_cbor(own ? Json::array({own->bytes, own->swap_bytes, own->origin, own->is_shared}) : Json());
  std::optional<MemoryLimit> least;
  for (const std::string& message : job.exchange({said.begin(), said.end()})) {
    const Json limit = Json::from_cbor(message);
    if (!limit.is_null()) keep_smaller(least, MemoryLimit{limit[0], limit[1], limit[2], limit[3]});
  }
  return least;
}

}  // namespace

Fit Capacity::fit(const Footprint& footprint) const {
  return std::min(fit_in(device, footprint.device_bytes() + pending_nccl_bytes(footprint), footprint.device),
                  fit_in(host, footprint.host_bytes(), DeviceKind::cpu));
}

std::string Capacity::compare(const Footprint& footprint) const {
  const int64_t nccl_bytes = pending_nccl_bytes(footprint);
  if (host && fit_in(host, footprint.host_bytes(), DeviceKind::cpu) <
                  fit_in(device, footprint.device_bytes() + nccl_bytes, footprint.device)) {
    return fmt::format("a rank needs {} of host memory, and the limit is {} ({})",
                       format_bytes(footprint.host_bytes()), format_bytes(host->bytes), host->origin);
  }
  std::string need = "a rank needs " + format_bytes(footprint.device_bytes());
  if (nccl_bytes > 0) need += fmt::format(" plus about {} for NCCL", format_bytes(nccl_bytes));
  return device
             ? fmt::format("{}, and the limit is {} ({})", need, format_bytes(device->bytes), device->origin)
             : need;
}

Capacity measure_capacity(const RunShape& shape, std::optional<int> gpu, JobControl& job) {
  const std::vector<MemoryPool> pools = memory_pools();
  const auto mark = [](const MemoryPool& pool) { return fmt::format("<{} {}>", host_name(), pool.id); };
  std::string own;
  for (const MemoryPool& pool : pools) own += mark(pool);
  const std::vector<std::string> all = job.exchange(own);
  const std::optional<MemoryLimit> on_host = host_limit(pools, [&](const MemoryPool& pool) {
    return std::ranges::count_if(all, [wanted = mark(pool)](const std::string& marks) {
      return marks.find(wanted) != std::string::npos;
    });
  });
  std::optional<MemoryLimit> on_device = given_limit(shape.config);
  on_every_rank(job, [&] {
    if (!on_device) on_device = gpu ? gpu_limit(*gpu) : on_host;
  });
  return {least_of_all_ranks(on_device, job), least_of_all_ranks(gpu ? on_host : std::nullopt, job),
          shape.config.hardware.memory ? 0 : shape.footprint().nccl_bytes};
}

Capacity expected_capacity(const RunShape& shape) {
  if (shape.config.hardware.memory) return {given_limit(shape.config)};
  const int ranks_on_host = shape.sharding().hosts().largest();
  if (shape.device == DeviceKind::cpu) {
    return {host_limit(memory_pools(), [&](const MemoryPool&) { return ranks_on_host; })};
  }
  const GpuSurvey survey = survey_gpus();
  if (!survey.usable()) return {};
  const GpuInfo& gpu = *std::ranges::min_element(survey.gpus, {}, &GpuInfo::memory_bytes);
  const int64_t on_host = std::min<int64_t>(ranks_on_host, std::ssize(survey.gpus));
  return {MemoryLimit{gpu.memory_bytes, 0, fmt::format("this machine's {}", gpu.name)},
          host_limit(memory_pools(), [&](const MemoryPool&) { return on_host; })};
}

int64_t measured_peak_bytes(std::optional<int> gpu, const MemoryPlan& plan) {
  if (!gpu) {
    const int64_t shared = std::min(resident_shared_bytes(), plan.total_shared_bytes());
    return peak_resident_bytes() - std::max<int64_t>(shared - (plan.total_shared_bytes() / plan.sharers), 0);
  }
  const GpuMemory now = gpu_memory(*gpu);
  return now.total_bytes - now.free_bytes;
}

}  // namespace zrun
