#include "comm/rendezvous.h"

#include <map>
#include <sstream>

#include "test/support/checks.h"

namespace zrun::test {
namespace {

using namespace std::chrono_literals;

// Later entries override earlier ones.
Environment environment_of(const std::string& assignments) {
  std::map<std::string, std::string> values;
  std::istringstream words(assignments);
  for (std::string word; words >> word;) {
    values[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  return [values](const char* name) { return values.contains(name) ? values.at(name) : ""; };
}

Rendezvous plan_for(const std::string& assignments) { return plan_rendezvous(environment_of(assignments)); }

const std::string torchrun =
    "RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none ";
const std::string srun =
    "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_JOB_ID=77 SLURM_STEP_ID=0 "
    "SLURM_STEP_NODELIST=gpu[08-09] ";
const std::string mpirun =
    "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1 PMIX_NAMESPACE=job@1 ";

TEST_CASE("the innermost launcher places a rank", "[control]") {
  const auto placement = [](const std::string& assignments) {
    const Placement found = find_placement(environment_of(assignments));
    return fmt::format("{} {}/{}{}", found.launcher, found.rank, found.ranks, found.offers_mpi ? " MPI" : "");
  };
  CHECK(placement("") == " 0/1");
  CHECK(placement(srun) == "srun 3/8");
  CHECK(placement(srun + "PMIX_RANK=3") == "srun 3/8 MPI");
  CHECK(placement(srun + "PMI_RANK=3 PMI_SIZE=8") == "srun 3/8 MPI");
  CHECK(placement(srun + "PMI_RANK=5 PMI_SIZE=6") == "mpiexec 5/6 MPI");
  CHECK(placement(srun + mpirun) == "mpirun 0/2 MPI");
  CHECK(placement(srun + "PMIX_RANK=3 " + torchrun) == "torchrun 1/4");
  CHECK(placement(mpirun + torchrun) == "torchrun 1/4");
}

TEST_CASE("a launcher that gives only a rank leaves the rest to MPI", "[control]") {
  const std::string prterun = "PMIX_RANK=2 PRTE_LAUNCHED=1 ";
  for (const std::string& assignments : {prterun, prterun + srun, std::string("PMI_RANK=2")}) {
    const Placement found = find_placement(environment_of(assignments));
    CHECK((found.rank == 2 && found.offers_mpi && !found.knows_ranks));
  }
  CHECK(find_placement(environment_of(prterun + mpirun)).knows_ranks);
}

TEST_CASE("a job that leaves most of its allocation idle is told so", "[control]") {
  const auto said = [](const std::string& assignments, int ranks) {
    return describe_idle_allocation(environment_of(assignments), ranks).value_or("");
  };
  CHECK_THAT(said("SLURM_NTASKS=8 SLURM_JOB_NUM_NODES=1", 1),
             ContainsSubstring("8 tasks, and this job has only 1 rank;"));
  CHECK_THAT(said(torchrun + "SLURM_JOB_NUM_NODES=4 LOCAL_WORLD_SIZE=4", 4), ContainsSubstring("4 nodes"));
  CHECK(said(torchrun + "SLURM_JOB_NUM_NODES=2 SLURM_NTASKS=2", 4).empty());
  CHECK(said(srun + "SLURM_NTASKS=64", 8).empty());
  CHECK(said("SLURM_NTASKS=1 SLURM_JOB_NUM_NODES=1", 1).empty());
  CHECK(said("", 1).empty());
}

TEST_CASE("a launcher's variables lead to rank 0", "[control]") {
  const auto way = [](const std::string& assignments) {
    const Rendezvous plan = plan_for(assignments);
    return plan.addresses.at(0) + (plan.loopback_only ? " only" : "");
  };
  CHECK(way(torchrun) == "head");
  CHECK(way(torchrun + "MASTER_ADDR=localhost") == "localhost");
  CHECK(way(torchrun + "MASTER_ADDR=localhost LOCAL_WORLD_SIZE=") == "127.0.0.1 only");
  CHECK(way(torchrun + "LOCAL_WORLD_SIZE=4") == "127.0.0.1 only");
  CHECK(way(torchrun + "ZRUN_MASTER_ADDR=fast") == "fast");
  CHECK(way(srun) == "gpu08");
  CHECK(way(srun + "SLURM_STEP_NODELIST=one,two[1-2]") == "one");
  CHECK(way(srun + "SLURM_STEP_NODELIST=rack[3,5]-n[007-010,12].ib,spare") == "rack3-n007.ib");
  CHECK(way(srun + "SLURM_STEP_TASKS_PER_NODE=8") == "127.0.0.1 only");
  CHECK(way(mpirun + "OMPI_COMM_WORLD_LOCAL_SIZE=2") == "127.0.0.1 only");
  CHECK(plan_for(srun + "ZRUN_MASTER_PORT=1234").ports == std::vector<uint16_t>{1234});
  CHECK(plan_for(srun + "ZRUN_JOIN_TIMEOUT=7").join_timeout == 7s);
}

TEST_CASE("ports and token belong to the job, not to the rank", "[control]") {
  const Rendezvous first = plan_for(torchrun);
  const Rendezvous second = plan_for(torchrun + "RANK=0 MASTER_ADDR=localhost");
  CHECK((first.ports == second.ports && first.token == second.token));
  CHECK(std::ranges::count(first.ports, 29500) == 0);

  const Rendezvous neighbour = plan_for(torchrun + "MASTER_PORT=29501");
  CHECK((first.ports != neighbour.ports && first.token != neighbour.token));
  CHECK(plan_for(srun).token != plan_for(srun + "SLURM_STEP_ID=1").token);
  const Rendezvous secret = plan_for(torchrun + "ZRUN_JOB_SECRET=s");
  CHECK((first.ports == secret.ports && first.token != secret.token));
}

TEST_CASE("too few or wrong variables are refused with advice", "[control]") {
  const auto refusal = [](const std::string& text) { return refusal_of([&] { plan_for(text); }); };
  CHECK_THAT(refusal(srun + mpirun), ContainsSubstring("set ZRUN_MASTER_ADDR"));
  CHECK_THAT(refusal("PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=2"), ContainsSubstring("set ZRUN_MASTER_PORT"));
  CHECK_THAT(refusal(torchrun + "RANK=4"), ContainsSubstring("RANK must be from 0 to 3"));
  CHECK_THAT(refusal(torchrun + "ZRUN_MASTER_PORT=70000"), ContainsSubstring("from 1 to 65535"));
  CHECK_THAT(refusal(torchrun + "ZRUN_JOIN_TIMEOUT=5m"), ContainsSubstring("ZRUN_JOIN_TIMEOUT must be"));
}

}  // namespace
}  // namespace zrun::test
