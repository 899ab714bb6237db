#include <atomic>
#include <latch>
#include <thread>

#include "cli/doctor/collective_check.h"
#include "comm/launcher.h"
#include "comm/nccl_communicator.h"
#include "compute/cuda/gpu.h"
#include "compute/cuda/native.h"
#include "runtime/session/hardware/warm_up.h"
#include "test/gpu_doubles/machine.h"
#include "test/support/checks.h"
#include "test/support/ranks.h"
#include "test/support/setting.h"
#include "test/support/workbench.h"

namespace zrun::test {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;
using Texts = std::vector<std::string>;

// The device's own limit would end a test that NCCL's watchdog fails to end, with another message.
std::unique_ptr<Device> gpu_of(const Communicator& job) {
  return make_cuda_device({.index = job.rank(), .timeout = 20s});
}

std::unique_ptr<JobControl> watched(Communicator& job) {
  return watch_job({&job, [](Communicator*) {}}, std::make_shared<FailureLatch>(job.rank(), WatchOptions{}));
}

template <class Work>
std::string error_of(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

// Runs work(Communicator&, Workbench&) on a GPU for each rank, and returns their errors. No rank leaves
// early.
template <class Work>
Texts errors_on_gpus(int ranks, milliseconds timeout, const Work& work) {
  const Setting gpus("EMULATED_GPUS", std::to_string(ranks));
  std::latch all_done(ranks);
  return on_ranks(ranks, [&](Communicator& job) {
    Workbench bench(gpu_of(job));
    const auto communicator = make_nccl_communicator(job, bench.device(), timeout);
    std::string error = error_of([&] { work(*communicator, bench); });
    all_done.arrive_and_wait();
    return error;
  });
}

double sum_of_ones(Communicator& communicator, Workbench& bench) {
  const Tensor one = bench.constant(DType::f32, 1, 1, 1);
  communicator.all_reduce(bench.stream(), one);
  return bench.read(one)(0, 0);
}

TEST_CASE("collectives over NCCL", "[nccl]") {
  const int ranks = GENERATE(1, 2, 5);
  const Setting version("EMULATED_NCCL_VERSION", GENERATE("22809", "22602"));
  const Texts errors = errors_on_gpus(ranks, 20s, [](Communicator& communicator, Workbench& bench) {
    for (const int64_t share : {2, 1001}) {
      const std::string failed = failed_collectives(communicator, bench, share);
      if (!failed.empty()) throw SystemError("{}", failed);
    }
  });
  CHECK(errors == Texts(ranks));
}

TEST_CASE("a warm-up checks the reduction across hosts and the gather within one", "[nccl]") {
  using enum CollectiveCall::Kind;
  const CollectiveCall call{GENERATE(host_chain, gather_within_host), 7 * grain_elements * 4};
  const Hosts hosts = Hosts::named(Texts{"a", "b", "b", "a", "b"});
  const auto warm_up_once = [&](Communicator& communicator, Workbench& bench) {
    throw SystemError("{}", warm_up(communicator, bench, call, hosts));
  };
  CHECK(errors_on_gpus(5, 20s, warm_up_once) == Texts(5));
  const Setting fault("EMULATED_FAULT", "nccl_wrong_large");
  CHECK_THAT(errors_on_gpus(5, 20s, warm_up_once)[0], ContainsSubstring("of 112"));
}

TEST_CASE("a warm-up finds a few wrong elements in any collective", "[nccl]") {
  using enum CollectiveCall::Kind;
  const CollectiveCall call{GENERATE(all_reduce, reduce_scatter, all_gather, all_to_all), 20'000};
  const auto warm_up_once = [&](Communicator& communicator, Workbench& bench) {
    throw SystemError("{}", warm_up(communicator, bench, call));
  };
  CHECK(errors_on_gpus(3, 20s, warm_up_once) == Texts(3));
  const Setting fault("EMULATED_FAULT", "nccl_wrong_large");
  for (const std::string& error : errors_on_gpus(3, 20s, warm_up_once)) {
    CHECK_THAT(error, ContainsSubstring("of 19.5 KiB"));
  }
}

TEST_CASE("in blocking mode, a call that waits for an absent rank has a deadline too", "[nccl]") {
  const Setting blocking("NCCL_COMM_BLOCKING", "1");
  const Texts errors = errors_on_gpus(2, 1s, [](Communicator& communicator, Workbench& bench) {
    if (communicator.rank() == 0) sum_of_ones(communicator, bench);
  });
  CHECK_THAT(errors[0], ContainsSubstring("all-reduce did not end within 1 s"));
}

TEST_CASE("a job's GPUs join under its watch, or alone", "[nccl]") {
  const int ranks = GENERATE(1, 3);
  const Setting gpus("EMULATED_GPUS", std::to_string(ranks));
  const Texts failures = on_ranks(ranks, [](Communicator& job) {
    Workbench bench(gpu_of(job));
    std::string failed = failed_collectives(*join_gpus(*watched(job), bench.device(), 20s), bench, 33);
    // An orderly end leaves the device usable.
    bench.stream().synchronize();
    return failed;
  });
  CHECK(failures == Texts(ranks));
}

TEST_CASE("a collective waits neither for the GPU nor by the clock of the work ahead of it", "[nccl]") {
  const Texts errors = errors_on_gpus(2, 1s, [](Communicator& communicator, Workbench& bench) {
    const Tensor one = bench.constant(DType::f32, 1, 1, 1);
    const auto step_end = std::make_shared<std::atomic<Clock::time_point>>(Clock::time_point::max());
    emulated::enqueue(cuda::native_stream(bench.stream()), "a long step",
                      [step_end] { return Clock::now() > step_end->load(); });
    communicator.all_reduce(bench.stream(), one);
    *step_end = Clock::now() + 1500ms;
    if (bench.read(one)(0, 0) != 2) throw SystemError("a wrong sum");
  });
  CHECK(errors == Texts(2));
}

TEST_CASE("an overdue collective fails the device, and is named with advice", "[nccl]") {
  const Setting fault("EMULATED_FAULT", "nccl_hang:1:1");
  const Setting blocking("NCCL_COMM_BLOCKING", GENERATE("0", "1"));
  const Texts errors = errors_on_gpus(2, 1s, [](Communicator& communicator, Workbench& bench) {
    for (int i = 0; i < 3; ++i) sum_of_ones(communicator, bench);
  });
  // The first rank to give up may take the other with it.
  CHECK_THAT(errors[0] + errors[1],
             ContainsSubstring("all-reduce did not end within 1 s") && ContainsSubstring("ddp_timeout"));
  for (const std::string& error : errors) CHECK_THAT(error, ContainsSubstring("NCCL_DEBUG=INFO"));
}

TEST_CASE("an asynchronous error fails the device, and every later call", "[nccl]") {
  const Setting fault("EMULATED_FAULT", "nccl_error:1:1");
  Texts later(3);
  const Texts errors = errors_on_gpus(2, 60s, [&](Communicator& communicator, Workbench& bench) {
    const Tensor one = bench.constant(DType::f32, 1, 1, 1);
    const std::string error = error_of([&] {
      for (int i = 0; i < 3; ++i) sum_of_ones(communicator, bench);
    });
    if (communicator.rank() == 1) {
      later = {error_of([&] { communicator.all_reduce(bench.stream(), one); }),
               error_of([&] { communicator.exchange(""); }), error_of([&] { bench.stream().synchronize(); })};
      communicator.abort(1);
    }
    throw SystemError("{}", error);
  });
  CHECK_THAT(errors[1],
             ContainsSubstring("NCCL's all-reduce failed") && ContainsSubstring("NCCL_DEBUG=INFO"));
  CHECK(later == Texts(3, errors[1]));
  CHECK(!errors[0].empty());
}

TEST_CASE("a rank's death explains the broken connection that NCCL reports before it", "[nccl]") {
  const Setting fault("EMULATED_FAULT", "nccl_error:0:1");
  const Texts errors = on_ranks(1, [](Communicator& job) {
    Workbench bench(gpu_of(job));
    const auto latch = std::make_shared<FailureLatch>(job.rank(), WatchOptions{});
    const auto watched_job = watch_job({&job, [](Communicator*) {}}, latch);
    const auto communicator = make_nccl_communicator(*watched_job, bench.device(), 60s);
    const std::jthread lost_rank([&] {
      std::this_thread::sleep_for(1s);
      latch->raise({SystemError("lost rank 1"), 0});
    });
    return error_of([&] {
      for (int i = 0; i < 3; ++i) sum_of_ones(*communicator, bench);
    });
  });
  CHECK(errors[0] == "lost rank 1");
}

TEST_CASE("an abort ends the collectives of ranks whose hosts are busy", "[nccl]") {
  const Setting gpus("EMULATED_GPUS", "3");
  std::latch issued(3);
  const Texts errors = on_ranks(3, [&](Communicator& job) {
    Workbench bench(gpu_of(job));
    const auto watched_job = watched(job);
    const auto communicator = join_gpus(*watched_job, bench.device(), 60s);
    const Tensor one = bench.constant(DType::f32, 1, 1, 1);
    sum_of_ones(*communicator, bench);
    if (job.rank() != 2) communicator->all_reduce(bench.stream(), one);
    issued.arrive_and_wait();
    if (job.rank() == 2) communicator->abort(1);
    // As in a launch into a full queue, the host does nothing until the stream moves.
    const Clock::time_point deadline = Clock::now() + 20s;
    while (cudaStreamQuery(cuda::native_stream(bench.stream())) == cudaErrorNotReady) {
      expect(Clock::now() < deadline, "an end to the collective");
      std::this_thread::sleep_for(1ms);
    }
    return error_of([&] { bench.read(one); }) + ", " + error_of([&] { job.exchange(""); });
  });
  for (const std::string& error : errors) CHECK_THAT(error, ContainsSubstring(", another rank failed"));
  for (const int rank : {0, 1}) CHECK_THAT(errors[rank], !Catch::Matchers::StartsWith(","));
  CHECK_THAT(errors[2], ContainsSubstring("rank 2 has aborted"));
}

TEST_CASE("GPUs that call different collectives are told which", "[nccl]") {
  const Setting gpus("EMULATED_GPUS", "2");
  const Texts errors = on_ranks(2, [](Communicator& job) {
    Workbench bench(gpu_of(job));
    const auto watched_job = watched(job);
    const auto communicator = join_gpus(*watched_job, bench.device(), 60s);
    communicator->begin_step(3);
    std::string error = error_of([&] {
      sum_of_ones(*communicator, bench);
      if (job.rank() == 0) sum_of_ones(*communicator, bench);
      communicator->exchange("");
    });
    job.abort(1);  // Threads, unlike MPI's ranks, do not look for the job's failure while they wait.
    return error + error_of([&] { watched_job->exchange(""); });
  });
  for (const std::string& error : errors) {
    CHECK_THAT(error, ContainsSubstring("an all-reduce of 4 bytes in step 3, but rank 1 on"));
  }
}

TEST_CASE("neither NCCL's start nor its end waits for ever for a rank", "[nccl]") {
  const Setting gpus("EMULATED_GPUS", "2");
  const Texts start = on_ranks(2, [](Communicator& job) {
    if (job.rank() == 1) return job.exchange("+").back();
    return error_of([&] { make_nccl_communicator(job, *gpu_of(job), 200ms); });
  });
  CHECK_THAT(start[0], ContainsSubstring("NCCL's start did not end within 0.2 s"));

  const Texts end = on_ranks(2, [](Communicator& job) {
    Workbench bench(gpu_of(job));
    auto communicator = make_nccl_communicator(job, bench.device(), 1s);
    const Tensor one = bench.constant(DType::f32, 1, 1, 1);
    sum_of_ones(*communicator, bench);
    if (job.rank() == 0) {
      communicator->all_reduce(bench.stream(), one);
      communicator.reset();
    }
    job.exchange("");
    return error_of([&] { bench.read(one); });
  });
  CHECK_THAT(end[0], ContainsSubstring("did not end within 1 s"));
}

TEST_CASE("NCCL's version has three parts", "[nccl]") {
  CHECK_THAT(nccl_version(), Catch::Matchers::Matches(R"(2\.\d\d\.\d+)"));
}

}  // namespace
}  // namespace zrun::test
