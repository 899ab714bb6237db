#include "runtime/session/hardware/hardware.h"

#include <set>

#include "comm/every_rank.h"
#include "comm/shared_memory.h"
#include "compute/check/rates.h"
#include "compute/cpu/cpu_device.h"
#include "core/host_name.h"
#include "core/json.h"
#include "runtime/session/hardware/host_cores.h"
#include "runtime/session/hardware/warm_up.h"

namespace zrun {
namespace {

// The GPUs that a rank could use.
struct GpuCandidates {
  std::string host;
  std::vector<std::string> uuids;
  std::string problem;  // Why there are none.
  bool leaves_gpu_idle = false;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GpuCandidates, host, uuids, problem, leaves_gpu_idle)

GpuCandidates find_candidates(std::optional<DeviceKind> wanted) {
  if (wanted == DeviceKind::cpu) return {.host = host_name(), .problem = "its config has device: cpu"};
  const GpuSurvey survey = survey_gpus();
  if (!survey.usable()) {
    if (wanted) throw InputError("device is cuda, but {}; or set device: cpu", survey.problem);
    return {.host = host_name(), .problem = survey.problem, .leaves_gpu_idle = survey.has_hardware};
  }
  GpuCandidates candidates{.host = host_name()};
  for (const GpuInfo& gpu : survey.gpus) candidates.uuids.push_back(gpu.uuid);
  return candidates;
}

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw SharedError(ExitStatus::bad_input, format, std::forward<Args>(args)...);
}

[[noreturn]] void refuse_odd_rank(int rank) {
  refuse(
      "rank {} differs from rank 0 in its model, stage, reduction, types or batch sizes; give every host "
      "the same config, model and data",
      rank);
}

[[noreturn]] void refuse_crowded_host(const std::vector<GpuCandidates>& all_ranks, size_t rank) {
  const std::string& host = all_ranks[rank].host;
  int64_t ranks = 0;
  std::set<std::string> gpus;
  for (const GpuCandidates& candidates : all_ranks) {
    if (candidates.host != host) continue;
    ++ranks;
    gpus.insert(candidates.uuids.begin(), candidates.uuids.end());
  }
  if (std::ssize(gpus) >= ranks) {
    refuse(
        "lower ranks have taken all the GPUs that rank {} on {} sees; give the ranks of a host the same "
        "CUDA_VISIBLE_DEVICES, or a different GPU each",
        rank, host);
  }
  refuse("{} has {} for {}, and each rank needs one of its own; start at most {} there, or set device: cpu",
         host, format_count(std::ssize(gpus), "GPU"), format_count(ranks, "rank"),
         format_count(std::ssize(gpus), "rank"));
}

// Each rank takes the first of its GPUs that no lower rank has. If it sees all of the host's GPUs, that is
// the GPU of its local rank. It also works where the launcher shows each rank only one GPU.
std::vector<int> assign_gpus(const std::vector<GpuCandidates>& all_ranks) {
  std::set<std::pair<std::string, std::string>> taken;
  std::vector<int> indices;
  for (const GpuCandidates& candidates : all_ranks) {
    if (candidates.uuids.empty()) {
      refuse(
          "rank {} on {} would train on the CPU, and other ranks on GPUs: {}; fix that, or set device: cpu "
          "for all",
          indices.size(), candidates.host, candidates.problem);
    }
    if (ranks_share_gpu()) {
      indices.push_back(0);
      continue;
    }
    const auto unclaimed = std::ranges::find_if(
        candidates.uuids, [&](const std::string& uuid) { return !taken.contains({candidates.host, uuid}); });
    if (unclaimed == candidates.uuids.end()) refuse_crowded_host(all_ranks, indices.size());
    taken.emplace(candidates.host, *unclaimed);
    indices.push_back(static_cast<int>(unclaimed - candidates.uuids.begin()));
  }
  return indices;
}

void note_idle_gpus(const std::vector<GpuCandidates>& all_ranks, const Notify& notify) {
  std::set<std::pair<std::string, std::string>> gpus;
  for (const GpuCandidates& candidates : all_ranks) {
    for (const std::string& uuid : candidates.uuids) gpus.emplace(candidates.host, uuid);
  }
  if (2 * all_ranks.size() > gpus.size()) return;
  notify(note("the job uses {} of its {} GPUs; start a rank for each with mpirun, srun or torchrun",
              all_ranks.size(), gpus.size()));
}

}  // namespace

std::optional<int> choose_gpu(std::optional<DeviceKind> wanted, JobControl& job, const Notify& notify) {
  const std::vector<uint8_t> own =
      Json::to_cbor(make_on_every_rank(job, [&] { return find_candidates(wanted); }));
  std::vector<GpuCandidates> all_ranks;
  for (const std::string& bytes : job.exchange({own.begin(), own.end()})) {
    all_ranks.push_back(Json::from_cbor(bytes));
  }
  if (std::ranges::any_of(all_ranks,
                          [](const GpuCandidates& candidates) { return !candidates.uuids.empty(); })) {
    const int gpu = assign_gpus(all_ranks)[job.rank()];
    note_idle_gpus(all_ranks, notify);
    return gpu;
  }
  if (const auto idle = std::ranges::find(all_ranks, true, &GpuCandidates::leaves_gpu_idle);
      idle != all_ranks.end()) {
    notify(warning("using the CPU, although {} has a GPU: {}", idle->host, idle->problem));
  }
  on_every_rank(job, [&] { require_cpu_collectives(job); });
  return std::nullopt;
}

Hardware::Hardware(const HardwareOptions& options, std::optional<int> gpu, JobControl& job,
                   const Notify& notify)
    : job_(job), notify_(notify) {
  if (!gpu) {
    const int shared_cores = default_threads(job, [&](const Message& message) {
      if (!options.threads) notify(note("{}", message.text));
    });
    device_ = make_cpu_device(options.threads.value_or(shared_cores));
    return;
  }
  gpu_options_ = {.index = *gpu,
                  .tf32 = options.tf32,
                  .timeout = options.timeout,
                  .notify = [notify](const Message& message) { notify(warning("{}", message.text)); }};
  if (options.decoder != nullptr) {
    gpu_options_.fast = check_fast_kernels(gpu_options_, *options.decoder, options.decoder_type,
                                           options.decoder_samples, job, notify);
  }
  if (options.times_operations) gpu_options_.operation_times = std::make_shared<OperationTimes>();
  on_every_rank(job, [&] { device_ = make_cuda_device(gpu_options_); });
  gpu_ranks_ = join_gpus(job, *device_, options.timeout);
  if (job.ranks() > 1) warm_up_collectives(options.collectives, options.hosts.with_ranks(job.ranks()));
}

void Hardware::map_shared_memory(int64_t bytes) {
  // Ranks that disagree on the size would write outside the memory, or over each other's values.
  if (const std::optional<int> other = first_to_differ(job_, std::to_string(bytes))) refuse_odd_rank(*other);
  if (bytes == 0) return;
  shared_memory_ = share_memory(job_, bytes);
  if (shared_memory_) return;
  throw SharedError(ExitStatus::bad_input,
                    "out of memory: the ranks cannot map {} of shared memory; raise 'ulimit -v', "
                    "kernel.shmmax or kernel.shmall, or use fewer ranks",
                    format_bytes(bytes));
}

void Hardware::warm_up_collectives(const std::set<CollectiveCall>& calls, const Hosts& hosts) const {
  std::string listing;
  for (const auto [kind, bytes] : calls) listing += fmt::format("{} {} ", static_cast<int>(kind), bytes);
  if (const std::optional<int> other = first_to_differ(job_, listing)) refuse_odd_rank(*other);
  check::Bench bench(*device_);
  for (const CollectiveCall call : calls) {
    // The run needs buffers this large too, so the memory check is about to refuse it with better advice.
    const bool lacks_room = warm_up_bytes(call, hosts) > gpu_memory(gpu_options_.index).free_bytes;
    if (largest_of_all_ranks(job_, lacks_room ? 1 : 0) > 0) continue;
    const std::string wrong = first_reported_problem(*gpu_ranks_, warm_up(*gpu_ranks_, bench, call, hosts));
    if (wrong.empty()) continue;
    throw SharedError(ExitStatus::failed,
                      "the GPUs exchange wrong values ({}); try NCCL_P2P_DISABLE=1, and check it "
                      "with 'zrun doctor'",
                      wrong);
  }
}

void Hardware::check_matmuls(const DecoderSpec& spec, const DecoderParameters& parameters,
                             const DecoderOptions& options) const {
  if (!gpu_ranks_ || !gpu_options_.fast.matmul) return;
  check::Bench tested(*device_);
  check::Bench reference(make_reference_gpu(gpu_options_));
  const std::set<check::LinearShape> shapes = linear_shapes(spec, parameters, options);
  // The mode changes the bits, so the choice must not depend on the stage or on the number of ranks.
  set_addend_mode(*device_, AddendMode::epilogue);
  const auto is_exact = [&](const check::LinearShape& shape) {
    return !shape.trained || !shape.is_in_layer || check::accumulates_exactly(shape, tested);
  };
  if (!std::ranges::all_of(shapes, is_exact)) {
    set_addend_mode(*device_, AddendMode::separate_kernel);
    notify_(
        note("cuBLASLt {} rounds differently when it accumulates, so a separate kernel adds the gradients",
             cublaslt_version()));
  }
  for (const check::LinearShape& shape : shapes) {
    const std::string mismatch = check::linear_mismatch(shape, tested, reference);
    if (mismatch.empty()) continue;
    throw SystemError(
        "cuBLASLt {} gives a wrong result at this model's size ({}); run 'zrun doctor', and try another "
        "version of cuBLAS or another machine",
        cublaslt_version(), mismatch);
  }
}

double Hardware::matmul_flops(const DecoderSpec& spec, const DecoderOptions& options) const {
  constexpr double seconds = 0.01;
  const int64_t longest = gpu_ranks_ ? 8 * kibi : kibi;
  int64_t widest = 1;
  spec.for_each_body<GatedMlpSpec>(
      [&](const auto& mlp) { widest = std::max(widest, mlp.intermediate_size); });
  return check::matmul_flops(
      *device_, options.type, std::min(options.samples * options.longest_sample, longest),
      std::min(widest, longest), std::min(spec.hidden_size, longest), Transpose::b, seconds);
}

}  // namespace zrun
