#include "cli/doctor/examination.h"

#include <mutex>
#include <thread>

#include "cli/doctor/collective_check.h"
#include "comm/every_rank.h"
#include "comm/nccl_communicator.h"
#include "comm/single_rank.h"
#include "comm/thread_communicator.h"
#include "runtime/session/hardware/kernel_check.h"
#include "runtime/session/hardware/warm_up.h"

namespace zrun {
namespace {

using Cases = std::vector<check::Case>;

std::string version_or_problem(std::string (*version)()) {
  try {
    return version();
  } catch (const Error& error) {
    return error.what();
  }
}

bool has_nccl() {
  try {
    return !nccl_version().empty();
  } catch (const Error&) {
    return false;
  }
}

std::vector<Cases> cases_by_operation(bool few) {
  std::vector<Cases> groups;
  for (check::Case& next : check::conformance_cases()) {
    if (few && next.large) continue;
    if (groups.empty() || groups.back().front().operation != next.operation) groups.emplace_back();
    groups.back().push_back(std::move(next));
  }
  for (Cases& group : groups) {
    if (few && group.size() > 3) group = {group.front(), group[group.size() / 2], group.back()};
  }
  return groups;
}

// Of Qwen2.5-1.5B at 16 x 1,024 tokens, with its head; and of Llama-3-8B at 4,096, with an adapter.
std::vector<check::LinearShape> real_linear_shapes(bool quick) {
  if (quick) return {{130, 24, 40}};
  return {{16'384, 1536, 8960},
          {16'384, 8960, 1536},
          {16'384, 1536, 256},
          {1664, 1536, 151'936, DType::bf16, DType::f32},
          {4096, 4096, 14'336},
          {4096, 14'336, 4096},
          {4096, 16, 4096},
          {4096, 4096, 16, DType::bf16, DType::f32},
          {2048, 896, 4864, DType::f32, DType::f32}};
}

// Of those two, and of Qwen2.5-0.5B.
std::vector<check::AttentionShape> real_attention_shapes(bool quick) {
  if (quick) return {{2, 9, 2, 1, 64}};
  return {{16, 1024, 12, 2, 128}, {1, 4096, 32, 8, 128}, {2, 2047, 14, 2, 64}};
}

// The first mismatch that `mismatch_of` finds.
template <class Shapes, class Check>
std::string first_of(const Shapes& shapes, const Check& mismatch_of) {
  for (const auto& shape : shapes) {
    if (std::string mismatch = mismatch_of(shape); !mismatch.empty()) return mismatch;
  }
  return {};
}

// Every rank makes every call, whatever it has found so far.
std::string first_wrong_collective(Communicator& communicator, check::Bench& bench, int64_t whole_bytes) {
  using enum CollectiveCall::Kind;
  const int64_t share_bytes = round_up(whole_bytes / communicator.ranks(), kibi);
  std::string first;
  for (const CollectiveCall call : {CollectiveCall{all_reduce, whole_bytes},
                                    {reduce_scatter, share_bytes},
                                    {all_gather, share_bytes},
                                    {all_to_all, share_bytes}}) {
    const std::string wrong = warm_up(communicator, bench, call);
    if (first.empty()) first = wrong;
  }
  return first;
}

void print_rates(const std::vector<check::Rate>& rates, const PrintLine& print) {
  for (const check::Rate& rate : rates) {
    print(fmt::format("  {:<40}{:>12.1f} {}", rate.name, rate.per_second / 1e9,
                      rate.unit == check::RateUnit::flops ? "GFLOP/s" : "GB/s"));
  }
}

}  // namespace

void describe_gpus(const GpuSurvey& survey, const PrintLine& print) {
  const auto line = [&](const std::string& label, const std::string& text) {
    print(fmt::format("{:<10}{}", label, text));
  };
  if (survey.runtime_version > 0) line("toolkit", "CUDA " + format_cuda_version(survey.runtime_version));
  if (survey.driver_version > 0) line("driver", "CUDA " + format_cuda_version(survey.driver_version));
  for (size_t index = 0; index < survey.gpus.size(); ++index) {
    const GpuInfo& gpu = survey.gpus[index];
    line(fmt::format("GPU {}", index),
         fmt::format("{}, sm_{}, {}, {}", gpu.name, gpu.capability,
                     format_count(gpu.multiprocessors, "multiprocessor"), format_bytes(gpu.memory_bytes)));
  }
  if (!survey.usable()) return line("no GPU", survey.problem);
  line("cuBLASLt", version_or_problem(cublaslt_version));
  line("NCCL", version_or_problem(nccl_version));
}

bool Examination::run(Device& device, std::optional<int> gpu, Communicator& communicator) const {
  const bool leads = communicator.rank() == 0;
  const PrintLine say = leads ? print : [](const std::string& /*text*/) {};
  bool passed = true;
  const auto report = [&](const std::string& subject, const std::string& own_fault) {
    const std::string fault = first_complaint(communicator, own_fault);
    say(fmt::format("  {:<40}{}", subject, fault.empty() ? "ok" : "FAILED: " + fault));
    passed = passed && fault.empty();
  };

  const bool quick = scale == check::Scale::tiny;
  check::Bench bench(device);
  check::Bench reference(make_reference());
  say(fmt::format("\nKernels of {} on {}, against {}", format_count(communicator.ranks(), "rank"),
                  device.description(), reference_name));
  for (const Cases& cases : cases_by_operation(quick)) {
    report(fmt::format("{}, {}", cases.front().operation, format_count(std::ssize(cases), "case")),
           first_mismatch(cases, bench, reference));
  }

  if (gpu) {
    check::Bench plain(make_reference_gpu({.index = *gpu}));
    say(fmt::format("\nFast kernels at {} sizes, against plain kernels", quick ? "small" : "real"));
    const std::vector linear = real_linear_shapes(quick);
    report("Matmul, " + format_count(std::ssize(linear), "layer"),
           first_of(linear, [&](const auto& shape) { return check::linear_mismatch(shape, bench, plain); }));
    const std::vector attention = real_attention_shapes(quick);
    report("Attention, " + format_count(std::ssize(attention), "shape"),
           first_of(attention,
                    [&](const auto& shape) { return check::attention_mismatch(shape, bench, plain); }));
  }

  say("\nCollectives");
  for (const int64_t share : {int64_t{2}, quick ? int64_t{1001} : int64_t{300'007}}) {
    report(format_count(share, "element") + " a rank", failed_collectives(communicator, bench, share));
    bench.clear();
  }
  if (communicator.ranks() > 1) {
    const int64_t large_bytes = scale == check::Scale::gpu ? 256 * mebi : 32 * mebi;
    const int64_t bytes = quick ? 64 * kibi : large_bytes;
    report(format_bytes(bytes) + " in all", first_wrong_collective(communicator, bench, bytes));
    print_rates(measure_collectives(communicator, bench, bytes), say);
    bench.clear();
  }

  on_first_rank(communicator, [&] {
    const DType type = scale == check::Scale::cpu ? DType::f32 : DType::bf16;
    say(fmt::format("\nRates in {}{}", type_name(type), quick ? ", at sizes too small to mean much" : ""));
    print_rates(check::measure_rates(device, type, scale), say);
  });
  return passed;
}

void on_each_gpu(int gpus, const std::function<void(Device&, Communicator&)>& work) {
  const auto job = make_thread_communicators(gpus);
  std::once_flag failed;
  std::exception_ptr first_failure;
  const auto serve = [&](int rank) {
    const GpuOptions options{.index = rank, .timeout = std::chrono::minutes(2)};
    std::unique_ptr<Device> device;
    std::unique_ptr<Communicator> communicator;
    try {
      device = make_cuda_device(options);
      communicator = gpus > 1 || has_nccl()
                         ? make_nccl_communicator(*job[rank], *device, options.timeout, RanksAre::threads)
                         : make_single_rank_communicator();
      work(*device, *communicator);
    } catch (...) {
      std::call_once(failed, [&] { first_failure = std::current_exception(); });
      (communicator ? communicator : job[rank])->abort(1);
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(gpus);
    for (int rank = 0; rank < gpus; ++rank) threads.emplace_back(serve, rank);
  }
  if (first_failure) std::rethrow_exception(first_failure);
}

}  // namespace zrun
