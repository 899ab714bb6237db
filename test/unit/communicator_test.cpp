#include <thread>

#include "cli/doctor/collective_check.h"
#include "comm/communicator.h"
#include "comm/launcher.h"
#include "comm/mpi_communicator.h"
#include "test/support/checks.h"
#include "test/support/ranks.h"
#include "test/support/workbench.h"

namespace zrun::test {
namespace {

TEST_CASE("collectives among threads", "[communicator]") {
  const int ranks = GENERATE(1, 2, 5);
  const auto failures = on_ranks(ranks, [](Communicator& communicator) {
    Workbench bench(1);
    return failed_collectives(communicator, bench, 1001);
  });
  CHECK(failures == std::vector<std::string>(ranks));
}

TEST_CASE("collectives of a single rank", "[communicator]") {
  Workbench bench(1);
  CHECK(failed_collectives(*make_single_rank_communicator(), bench, 1001).empty());
}

TEST_CASE("different calls fail the next exchange on every rank", "[communicator]") {
  const auto errors = on_ranks(3, [](Communicator& threads) -> std::string {
    const auto job = make_watched_job({&threads, [](JobControl*) {}}, nullptr,
                                      std::make_shared<FailureLatch>(threads.rank(), WatchOptions{}));
    Workbench bench(1);
    const Tensor values = bench.constant(DType::f32, 3, 4, 1);
    // Threads complete these calls without noticing that they differ.
    require_cpu_collectives(*job).all_to_all(bench.stream(), values,
                                             values.shaped(0, job->rank() == 2 ? 3 : 4));
    bench.stream().synchronize();
    try {
      job->exchange("");
    } catch (const JobFailure& failure) {
      return failure.what();
    }
    return "(none)";
  });
  for (const std::string& error : errors) {
    CHECK_THAT(error, ContainsSubstring("ranks 0 and 2 have called different"));
  }
}

TEST_CASE("an abort releases the ranks that wait", "[communicator]") {
  CHECK_THROWS_WITH(on_ranks(3,
                             [](Communicator& communicator) {
                               expect(communicator.rank() != 2, "a healthy rank");
                               return communicator.exchange("");
                             }),
                    "another rank failed");
}

TEST_CASE("a rank that comes after an abort does not touch the buffers of one that has left",
          "[communicator]") {
  const auto job = make_thread_communicators(2);
  job[0]->abort(1);
  for (const auto& communicator : job) {
    Workbench bench(1);
    communicator->all_reduce(bench.stream(), bench.constant(DType::f32, 1, 8, 1));
    CHECK_THROWS_WITH(bench.stream().synchronize(), "another rank failed");
  }
}

TEST_CASE("collectives over MPI, beyond the size of one message", "[.][mpi]") {
  const auto communicator = make_mpi_communicator();
  for (const int64_t share : {2, 1001, 2'200'003}) {
    Workbench bench(1);
    CHECK(failed_collectives(*communicator, bench, share).empty());
  }
}

// test_dead_ranks.py runs each section on two ranks.
TEST_CASE("ranks that disagree over MPI get an error, and no process is ended", "[.][at_odds]") {
  using namespace std::chrono_literals;
  std::unique_ptr<JobControl> job = join_job();
  Communicator& cpu = require_cpu_collectives(*job);
  const bool is_odd = job->rank() == 1;
  Workbench bench(1);
  const Tensor values = bench.constant(DType::f32, 1, 8, 1);
  const auto reduce = [&](int64_t elements) { cpu.all_reduce(bench.stream(), values.slice({0, elements})); };
  const auto finish = [&] {
    bench.stream().synchronize();
    job->exchange("");
  };
  const auto names = [](const std::string& odd_call) {
    return Catch::Matchers::Matches("the ranks disagree: rank 0 on .* an all-reduce of 32 bytes in step 7, " +
                                    ("but rank 1 on .* " + odd_call) + " in step 7; .*");
  };
  job->begin_step(7);
  if (!is_odd) {
    job->set_timeouts({.collective = 3s});
    reduce(8);
  }

  SECTION("kind") {
    if (is_odd) cpu.all_gather(bench.stream(), values.slice({4, 8}), values);
    CHECK_THROWS_WITH(finish(), names("an all-gather of 16 bytes per rank"));
  }
  SECTION("size") {
    if (is_odd) reduce(4);
    CHECK_THROWS_WITH(finish(), names("an all-reduce of 16 bytes"));
  }
  SECTION("exchange") { CHECK_THROWS_WITH(finish(), names("an exchange of messages")); }
  SECTION("end") {
    if (is_odd) {
      CHECK_NOTHROW(job.reset());
    } else {
      CHECK_THROWS_WITH(finish(), names("the end of the job"));
    }
  }
  SECTION("slow") {
    if (is_odd) {
      while (!job->failure()) std::this_thread::sleep_for(10ms);
      CHECK_THROWS_WITH(finish(), ContainsSubstring("has failed; its own message"));
    } else {
      CHECK_THROWS_WITH(finish(), ContainsSubstring("all-reduce did not end within 3 s"));
      job->abort(1);
    }
  }
}

}  // namespace
}  // namespace zrun::test
