// The double of NCCL gives right results, and enforces each of its rules.
#include <nccl.h>

#include <array>
#include <deque>
#include <thread>
#include <utility>

#include "test/gpu_doubles/library_rig.h"
#include "test/support/setting.h"

namespace zrun::test::libraries {
namespace {

ncclUniqueId new_id() {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  return id;
}

ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state = ncclInternalError;
  ncclCommGetAsyncError(comm, &state);
  return state;
}

// For one thread that plays all ranks: what is still in progress now waits for another rank.
ncclResult_t settle(ncclComm_t comm) {
  for (int i = 0; i < 5; ++i) state_of(comm);
  return state_of(comm);
}

struct Rank : Gpu {
  Rank(const ncclUniqueId& id, int ranks, int rank, int gpu) : Gpu(gpu), number(rank) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclCommInitRankConfig(&comm, ranks, id, rank, &config);
  }
  ~Rank() { ncclCommAbort(comm); }

  ncclResult_t sum(size_t count = 1, ncclDataType_t type = ncclFloat32) {
    return ncclAllReduce(data, data, count, type, ncclSum, comm, stream);
  }
  ncclResult_t send(int peer) { return ncclSend(data, 1, ncclFloat32, peer, comm, stream); }
  ncclResult_t receive(int peer) { return ncclRecv(data + 1 + peer, 1, ncclFloat32, peer, comm, stream); }
  bool is_stuck() {
    return cudaStreamQuery(stream) == cudaErrorNotReady && cudaStreamQuery(stream) == cudaErrorNotReady;
  }

  int number;
  ncclComm_t comm = nullptr;
  float* data = put(Floats(8, static_cast<float>(number + 1)));
};

struct Job {
  explicit Job(int count = 2) {
    for (int rank = 0; rank < count; ++rank) ranks.emplace_back(id, count, rank, rank);
    each([](Rank&) {});
  }
  // A rank's memory cannot be freed before its peers' kernels have been let go.
  ~Job() {
    for (Rank& rank : ranks) ncclCommAbort(std::exchange(rank.comm, nullptr));
  }

  void each(const std::function<void(Rank&)>& call) {
    for (Rank& rank : ranks) call(rank);
    for (Rank& rank : ranks) settle(rank.comm);
  }
  void sum() {
    each([](Rank& rank) { rank.sum(); });
  }

  Setting gpus{"EMULATED_GPUS", "3"};
  ncclUniqueId id = new_id();
  std::deque<Rank> ranks;
};

TEST_CASE("NCCL's collectives equal plain loops, in place and apart", "[doubles]") {
  for (const size_t count : {1, 7, 50'001}) {
    Floats sums(3 * count);
    Floats parts;
    for (size_t rank = 0; rank < 3; ++rank) {
      const Floats terms = pattern(3 * count, rank);
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += terms[i];
      for (size_t i = 0; i < count; ++i) parts.push_back(terms[(rank * count) + i]);
    }
    for (const bool in_place : {false, true}) {
      CAPTURE(count, in_place);
      Job job(3);
      const auto check_gives = [&](const Floats& want, bool only_own,
                                   const std::function<void(Rank&, float*, float*)>& call) {
        std::array<float*, 3> results{};
        job.each([&](Rank& rank) {
          float* source = rank.put(pattern(3 * count, rank.number));
          results.at(rank.number) = in_place ? source : rank.put(Floats(3 * count));
          call(rank, source, results.at(rank.number));
        });
        for (const Rank& rank : job.ranks) {
          const size_t first = only_own ? rank.number * count : 0;
          const Floats got = rank.get(results.at(rank.number) + first, only_own ? count : 3 * count);
          CHECK(std::equal(got.begin(), got.end(), &want[first]));
        }
      };
      check_gives(sums, false, [&](Rank& rank, float* from, float* to) {
        ncclAllReduce(from, to, 3 * count, ncclFloat32, ncclSum, rank.comm, rank.stream);
      });
      check_gives(sums, true, [&](Rank& rank, float* from, float* to) {
        ncclReduceScatter(from, to + (rank.number * count), count, ncclFloat32, ncclSum, rank.comm,
                          rank.stream);
      });
      check_gives(parts, false, [&](Rank& rank, float* from, float* to) {
        ncclAllGather(from + (rank.number * count), to, 4 * count, ncclInt8, rank.comm, rank.stream);
      });
    }
  }
}

TEST_CASE("NCCL rounds a sum at each hop of its ring", "[doubles]") {
  for (const bool bf16 : {false, true}) {
    const float big = bf16 ? 0x1p8F : 0x1p24F;
    Job job(3);
    job.each([&](Rank& rank) {
      rank.data = rank.put(Floats(3, rank.number == 0 ? big : 1), bf16);
      rank.sum(3, bf16 ? ncclBfloat16 : ncclFloat32);
    });
    for (const Rank& rank : job.ranks) CHECK(rank.get(rank.data, 3, bf16) == Floats{big + 2, big, big});
  }
}

TEST_CASE("NCCL's ranks may be processes, and blocking ones", "[doubles]") {
  const Setting gpus("EMULATED_GPUS", "2");
  const ncclUniqueId id = new_id();
  const pid_t child = fork();
  const int number = child == 0 ? 1 : 0;
  Gpu gpu(number);
  ncclComm_t comm = nullptr;
  float* data = gpu.put({static_cast<float>(number + 1)});
  const bool works = ncclCommInitRankConfig(&comm, 2, id, number, nullptr) == ncclSuccess &&
                     ncclAllReduce(data, data, 1, ncclFloat32, ncclSum, comm, gpu.stream) == ncclSuccess &&
                     gpu.get(data, 1)[0] == 3 && ncclCommFinalize(comm) == ncclSuccess &&
                     ncclCommDestroy(comm) == ncclSuccess;
  if (child == 0) _exit(works ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(works);
  CHECK(status == 0);
  CHECK(access(id.internal, F_OK) != 0);
}

TEST_CASE("NCCL_COMM_BLOCKING overrides a communicator's configuration", "[doubles]") {
  const Setting blocking("NCCL_COMM_BLOCKING", "1");
  Rank rank(new_id(), 1, 0, 0);
  CHECK(rank.sum() == ncclSuccess);
}

TEST_CASE("NCCL's start, first collective and end wait for every rank's host", "[doubles]") {
  const Setting gpus("EMULATED_GPUS", "2");
  const ncclUniqueId id = new_id();
  Rank first(id, 2, 0, 0);
  CHECK(settle(first.comm) == ncclInProgress);
  Rank second(id, 2, 1, 1);
  const auto check_waits = [&](const std::function<ncclResult_t(Rank&)>& call) {
    for (const Rank* rank : {&first, &second}) CHECK(settle(rank->comm) == ncclSuccess);
    CHECK(call(first) == ncclInProgress);
    CHECK(settle(first.comm) == ncclInProgress);
    CHECK(call(second) == ncclInProgress);
    for (const Rank* rank : {&second, &first}) CHECK(settle(rank->comm) == ncclSuccess);
    for (const Rank* rank : {&first, &second}) CHECK(rank->get(rank->data, 1)[0] == 3);
  };
  check_waits([](Rank& rank) { return rank.sum(); });
  check_waits([](Rank& rank) { return ncclCommFinalize(rank.comm); });
}

TEST_CASE("a collective reaches its stream only when it has been polled to success", "[doubles]") {
  Job job;
  for (Rank& rank : job.ranks) rank.sum();
  CHECK(job.ranks[0].get(job.ranks[0].data, 1)[0] == 1);
  CHECK(ncclCommDestroy(job.ranks[0].comm) == ncclInvalidArgument);
  CHECK(job.ranks[0].sum() == ncclInvalidArgument);
  CHECK(settle(job.ranks[0].comm) == ncclInvalidArgument);
}

TEST_CASE("a communicator's collectives keep their order across streams", "[doubles]") {
  const Setting order("EMULATED_ORDER", "newest");
  Job job;
  const Gpu other(0);
  job.sum();
  job.each([&](Rank& rank) {
    ncclAllReduce(rank.data, rank.data, 2, ncclFloat32, ncclSum, rank.comm,
                  rank.number == 0 ? other.stream : rank.stream);
  });
  CHECK(other.get(job.ranks[0].data, 2) == Floats{6, 3});
}

TEST_CASE("sends and receives progress together only within a group", "[doubles]") {
  Job job(3);
  job.each([](Rank& rank) {
    ncclGroupStart();
    for (int peer = 0; peer < 3; ++peer) CHECK(rank.send(peer) == ncclSuccess);
    for (int peer = 0; peer < 3; ++peer) CHECK(rank.receive(peer) == ncclSuccess);
    CHECK(ncclGroupEnd() == ncclInProgress);
  });
  for (const Rank& rank : job.ranks) CHECK(rank.get(rank.data + 1, 3) == Floats{1, 2, 3});
  job.each([](Rank& rank) { rank.send((rank.number + 1) % 3); });
  job.each([](Rank& rank) { rank.receive((rank.number + 2) % 3); });
  for (Rank& rank : job.ranks) CHECK(rank.is_stuck());
}

TEST_CASE("a fault holds NCCL's kernels until an abort, which leaves NaN and tells no peer", "[doubles]") {
  for (const bool reported : {false, true}) {
    const Setting fault("EMULATED_FAULT", reported ? "nccl_error:1:1" : "nccl_hang:1:1");
    Job job;
    job.sum();
    CHECK(job.ranks[1].get(job.ranks[1].data, 1)[0] == 3);
    job.sum();
    for (const int number : {1, 0}) {
      Rank& rank = job.ranks[number];
      CHECK(rank.is_stuck());
      CHECK(state_of(rank.comm) == (reported && number == 1 ? ncclRemoteError : ncclSuccess));
      CHECK(ncclCommAbort(std::exchange(rank.comm, nullptr)) == ncclSuccess);
      CHECK(all_nan(rank.get(rank.data, 1)));
    }
  }
}

TEST_CASE("NCCL answers what it can notice with a result", "[doubles]") {
  const ncclUniqueId id = new_id();
  ncclComm_t comm = nullptr;
  ncclConfig_t blank{};
  CHECK(ncclCommInitRankConfig(&comm, 1, id, 0, &blank) == ncclInvalidArgument);
  CHECK(ncclCommInitRankConfig(&comm, 1, id, 1, nullptr) == ncclInvalidArgument);
  CHECK(ncclGroupEnd() == ncclInvalidUsage);
  const Rank first(id, 2, 0, 0);
  const Rank second(id, 2, 1, 0);
  for (const Rank* rank : {&first, &second}) CHECK(settle(rank->comm) == ncclInvalidUsage);
  CHECK(std::string(ncclGetLastError(nullptr)) == "Duplicate GPU detected");
  Job job;
  ncclGroupStart();
  CHECK(job.ranks[0].send(2) == ncclInvalidArgument);
  CHECK(ncclGroupEnd() == ncclInvalidArgument);
}

TEST_CASE("what NCCL cannot notice is a violation", "[doubles]") {
  const auto check_refuses = [](const char* words, void (*call)(Rank&)) {
    check_dies(words, [call] {
      Job job;
      job.each(call);
      cudaStreamSynchronize(job.ranks[0].stream);
    });
  };
  check_refuses("ranks disagree", [](Rank& rank) { rank.sum(rank.number + 1); });
  check_refuses("ranks disagree",
                [](Rank& rank) { rank.sum(1, rank.number == 0 ? ncclFloat32 : ncclBfloat16); });
  check_refuses("ranks disagree", [](Rank& rank) {
    rank.number == 0 ? rank.sum()
                     : ncclAllGather(rank.data, rank.data + 1, 1, ncclFloat32, rank.comm, rank.stream);
  });
  check_refuses("not inside a live allocation", [](Rank& rank) { rank.sum(9); });
  check_refuses("not at its place", [](Rank& rank) {
    ncclReduceScatter(rank.data, rank.data, 4, ncclFloat32, ncclSum, rank.comm, rank.stream);
  });
  check_refuses("not at its place", [](Rank& rank) {
    ncclAllGather(rank.data, rank.data, 4, ncclFloat32, rank.comm, rank.stream);
  });
  check_refuses("overlaps another", [](Rank& rank) {
    ncclGroupStart();
    rank.receive(1);
    rank.receive(1);
  });
  check_refuses("two threads", [](Rank& rank) {
    ncclGroupStart();
    rank.send(1);
    std::thread(ncclCommAbort, rank.comm).join();
  });
  check_refuses("after its destruction or abort", [](Rank& rank) { ncclCommAbort(rank.comm); });
  check_refuses("after its destruction or abort", [](Rank& rank) { ncclCommDestroy(rank.comm); });
  check_refuses("after ncclCommFinalize", [](Rank& rank) {
    ncclCommFinalize(rank.comm);
    rank.sum();
  });
  check_refuses("only by sums", [](Rank& rank) { rank.sum(1, ncclInt32); });
}

}  // namespace
}  // namespace zrun::test::libraries
