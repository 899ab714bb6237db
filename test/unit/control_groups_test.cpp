#include "core/control_groups.h"

#include "runtime/session/hardware/host_cores.h"
#include "runtime/session/planning/host_memory.h"
#include "test/support/checks.h"
#include "test/support/scratch_folder.h"

namespace zrun::test {
namespace {

// A stand-in for /proc and /sys.
class FakeSystem {
 public:
  const Path& root() const { return root_.path(); }

  void write(const std::string& name, std::string_view text) const {
    std::filesystem::create_directories((root() / name).parent_path());
    root_.write(name, text);
  }

  void set_version_1_quota(const std::string& folder, int quota_us) const {
    write(folder + "/cpu.cfs_quota_us", fmt::format("{}\n", quota_us));
    write(folder + "/cpu.cfs_period_us", "100000\n");
  }

  std::vector<double> quota_cores() const {
    std::vector<double> cores;
    for (const CpuQuota& quota : cpu_quotas(root())) cores.push_back(quota.cores);
    return cores;
  }

 private:
  ScratchFolder root_;
};

TEST_CASE("the CPU quotas of a version 2 group and its ancestors count", "[control_groups]") {
  const FakeSystem system;
  CHECK(system.quota_cores().empty());
  const int all_cores = usable_cores(system.root());
  system.write("proc/self/mountinfo", "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");

  SECTION("on a host, where an ancestor is tightest") {
    system.write("proc/self/cgroup", "0::/jobs/a:b/step/task\n");
    system.write("sys/fs/cgroup/jobs/a:b/step/task/cpu.max", "800000 100000\n");
    system.write("sys/fs/cgroup/jobs/a:b/step/cpu.max", "max 100000\n");
    system.write("sys/fs/cgroup/jobs/a:b/cpu.max", "75000 50000\n");
    system.write("sys/fs/cgroup/jobs/other/cpu.max", "10000 100000\n");
    CHECK(system.quota_cores() == std::vector{8.0, 1.5});
    CHECK(usable_cores(system.root()) == 1);
  }
  SECTION("in a container with a cgroup namespace") {
    system.write("proc/self/cgroup", "0::/\n");
    system.write("sys/fs/cgroup/cpu.max", "25000 100000\n");
    CHECK(system.quota_cores() == std::vector{0.25});
    CHECK(usable_cores(system.root()) == 1);
  }
  SECTION("in a container without one, in a group of its own making") {
    system.write("proc/self/cgroup", "0::/pod\\x2da/inner\n");
    system.write("proc/self/mountinfo", "30 23 0:26 /pod\\134x2da /my\\040groups ro - cgroup2 cgroup rw\n");
    system.write("my groups/inner/cpu.max", "200000 100000\n");
    system.write("my groups/cpu.max", "400000 100000\n");
    CHECK(system.quota_cores() == std::vector{2.0, 4.0});
  }
  SECTION("but a quota adds no cores") {
    system.write("proc/self/cgroup", "0::/\n");
    system.write("sys/fs/cgroup/cpu.max", "1000000000 100000\n");
    CHECK(usable_cores(system.root()) == all_cores);
  }
}

TEST_CASE("the CPU quotas of a version 1 group and its ancestors count", "[control_groups]") {
  const FakeSystem system;
  const std::string top = "sys/fs/cgroup/cpu,cpuacct";
  const auto mount = [&](std::string_view subtree) {
    system.write("proc/self/mountinfo",
                 fmt::format("31 25 0:27 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
                             "32 25 0:28 /docker/ab /mnt/other rw - cgroup cgroup rw,cpu,cpuacct\n"
                             "33 25 0:28 {} /{} rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
                             "34 25 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n",
                             subtree, top));
  };
  system.write("proc/self/cgroup", "5:cpuset:/pinned\n4:cpu,cpuacct:/docker/abc/inner\n0::/\n");
  system.set_version_1_quota("mnt/other", 10'000);
  system.set_version_1_quota(top + "/pinned", 10'000);

  SECTION("on a host") {
    mount("/");
    system.set_version_1_quota(top + "/docker/abc/inner", -1);
    system.set_version_1_quota(top + "/docker/abc", 300'000);
    system.set_version_1_quota(top, -1);
    CHECK(system.quota_cores() == std::vector{3.0});
  }
  SECTION("in a container without a cgroup namespace") {
    mount("/docker/abc");
    system.set_version_1_quota(top + "/inner", 200'000);
    system.set_version_1_quota(top, 300'000);
    CHECK(system.quota_cores() == std::vector{2.0, 3.0});
  }
  SECTION("in a container with one") {
    mount("/");
    system.write("proc/self/cgroup", "4:cpu,cpuacct:/\n");
    system.set_version_1_quota(top, 300'000);
    CHECK(system.quota_cores() == std::vector{3.0});
  }
  SECTION("in a sandbox without a mount table") {
    system.set_version_1_quota("sys/fs/cgroup/cpu", 300'000);
    CHECK(system.quota_cores() == std::vector{3.0});
  }
}

TEST_CASE("a quota is divided only among the ranks in its group", "[control_groups]") {
  const std::vector<CpuQuota> quotas{{"task 0", 4}, {"job", 12}};
  const std::vector<std::string> two_ranks{"task 0", "job", "task 1", "job"};
  const std::vector<std::string> four_ranks{"task 0", "job", "task 1", "job", "job", "job"};
  CHECK(share_of_quotas(quotas, two_ranks) == 4);
  CHECK(share_of_quotas(quotas, four_ranks) == 3);
  CHECK_FALSE(share_of_quotas({}, two_ranks));
}

TEST_CASE("a memory limit inside a container without a cgroup namespace counts", "[control_groups]") {
  const FakeSystem system;
  system.write("proc/self/cgroup", "4:memory:/docker/abc/inner\n");
  system.write("proc/self/mountinfo",
               "33 25 0:28 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n");
  system.write("sys/fs/cgroup/memory/inner/memory.limit_in_bytes", "3000\n");
  system.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  const std::vector<MemoryPool> pools = memory_pools(system.root());
  REQUIRE(pools.size() == 1);
  CHECK(pools[0].free_bytes == 3000);
}

}  // namespace
}  // namespace zrun::test
