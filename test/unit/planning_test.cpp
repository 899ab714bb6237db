#include <random>

#include "cli/plan/estimate.h"
#include "comm/call_ledger.h"
#include "compute/cpu/cpu_device.h"
#include "runtime/session/planning/fitting.h"
#include "runtime/session/planning/host_memory.h"
#include "runtime/session/state_transfer.h"
#include "test/support/checks.h"
#include "test/support/ranks.h"
#include "test/support/replica.h"
#include "test/support/scratch_folder.h"

namespace zrun::test {
namespace {

class CountingDevice final : public Device {
 public:
  std::string description() const override { return inner_->description(); }
  std::unique_ptr<Stream> make_stream(StreamRole role) override { return inner_->make_stream(role); }
  std::unique_ptr<Event> make_event() override { return inner_->make_event(); }
  DeviceMemory allocate(int64_t bytes) override {
    allocated_bytes += bytes;
    return inner_->allocate(bytes);
  }
  DeviceMemory allocate_pinned(int64_t bytes) override {
    pinned_bytes += bytes;
    return inner_->allocate(bytes);
  }

  int64_t allocated_bytes = 0;
  int64_t pinned_bytes = 0;

 private:
  std::unique_ptr<Device> inner_ = make_cpu_device(1);
};

// Counts what rings would send.
class CountingCommunicator final : public Communicator {
 public:
  explicit CountingCommunicator(Communicator& inner) : inner_(inner) {}
  int rank() const override { return inner_.rank(); }
  int ranks() const override { return inner_.ranks(); }
  std::vector<std::string> exchange(const std::string& message) override { return inner_.exchange(message); }
  void abort(int exit_status) override { inner_.abort(exit_status); }
  void record(const Call& call) override { note(CollectiveCall::Kind::all_to_all, call.bytes); }
  void all_reduce(Stream& stream, const Tensor& values) override {
    sent_bytes += 2 * values.bytes() * (ranks() - 1) / ranks();
    note(CollectiveCall::Kind::all_reduce, values.bytes());
    inner_.all_reduce(stream, values);
  }
  void reduce_scatter(Stream& stream, const Tensor& whole, const Tensor& shard) override {
    sent_bytes += whole.bytes() - shard.bytes();
    note(CollectiveCall::Kind::reduce_scatter, shard.bytes());
    inner_.reduce_scatter(stream, whole, shard);
  }
  void all_gather(Stream& stream, const Tensor& shard, const Tensor& whole) override {
    sent_bytes += whole.bytes() - shard.bytes();
    note(CollectiveCall::Kind::all_gather, shard.bytes());
    inner_.all_gather(stream, shard, whole);
  }
  void transfer(Stream& stream, Transfer pieces) override {
    for (const Transfer::Piece& piece : pieces.sends) sent_bytes += piece.vector.bytes();
    inner_.transfer(stream, std::move(pieces));
  }

  int64_t sent_bytes = 0;
  std::set<CollectiveCall> calls;

 private:
  void note(CollectiveCall::Kind kind, int64_t bytes) { calls.insert({kind, bytes}); }

  Communicator& inner_;
};

BaseModel model_with(const Json& sizes) {
  const ScratchFolder folder;
  Json config = {{"model_type", "llama"}, {"num_attention_heads", 2}};
  config.update(sizes);
  folder.write("config.json", config.dump());
  return {folder.path(), DType::bf16};
}

BaseModel llama_7b() {
  return model_with({{"vocab_size", 32000},
                     {"hidden_size", 4096},
                     {"intermediate_size", 11008},
                     {"num_hidden_layers", 32},
                     {"num_attention_heads", 32}});
}

struct Seen {
  int64_t allocated_bytes;
  int64_t pinned_bytes;
  MemoryPlan taken;
  int64_t sent_bytes;
  bool finite;
  std::set<CollectiveCall> calls;
};

Seen take_two_steps(const RunShape& shape, Communicator& ranks) {
  CountingDevice device;
  CountingCommunicator communicator(ranks);
  Replica replica(shape.model->spec, shape.model->parameters, shape.replica_options(), device, communicator);
  draw_weights(replica.engine, 1);
  replica.engine.publish_weights();
  MicroBatch full;
  const std::vector<int32_t> tokens(shape.config.data.sequence_len, 1);
  for (int64_t row = 0; row < shape.config.batch.micro_batch_size; ++row) full.add_sample(tokens, tokens);
  const Pass pass{shape.micro_batches(), replica.decoder.training_order(), [&](Round& round) {
                    replica.decoder.train(round, round.micro_batch() ? full : MicroBatch{}, 1);
                  }};
  PassResult result;
  for (int64_t step = 1; step <= 2; ++step) {
    communicator.sent_bytes = 0;
    result = replica.engine.accumulate_gradients(pass);
    replica.engine.apply(AdamWSettings().by_parameter(*replica.engine.sharding().layout, 1e-3), 1);
  }
  const int64_t sent_bytes = communicator.sent_bytes;
  replica.engine.evaluate({1, replica.decoder.evaluation_order(), [&](Round& round) {
                             replica.decoder.evaluate(round, round.micro_batch() ? full : MicroBatch{});
                           }});
  replica.engine.finish();
  return {device.allocated_bytes, device.pinned_bytes, replica.arena.taken(), sent_bytes,
          result.finite(),        communicator.calls};
}

TEST_CASE("the plan is what a run allocates and sends, for any shape, stage and options", "[planning]") {
  std::mt19937 generator(1);
  const auto from = [&](int least, int most) {
    return std::uniform_int_distribution(least, most)(generator);
  };
  const auto coin = [&] { return from(0, 1) == 1; };
  for (int trial = 0; trial < 200; ++trial) {
    const BaseModel model =
        model_with({{"model_type", std::array{"llama", "qwen2", "qwen3", "olmo2"}.at(from(0, 3))},
                    {"vocab_size", from(5, 3000)},
                    {"hidden_size", 4 * from(1, 12)},
                    {"head_dim", 2 * from(1, 8)},
                    {"intermediate_size", from(1, 200)},
                    {"num_hidden_layers", from(1, 4)},
                    {"num_key_value_heads", from(1, 2)},
                    {"pad_token_id", 0},
                    {"tie_word_embeddings", coin()}});
    const RunShape shape{
        &model,
        {.model = {.bf16 = coin(), .gradient_checkpointing = coin(), .activation_offloading = coin()},
         .data = {.sequence_len = from(2, 12)},
         .batch = {.micro_batch_size = from(1, 3), .global_batch_size = from(1, 14)},
         .sharding = {.zero_stage = from(0, 3),
                      .optimizer_state = std::array{DType::f32, DType::bf16, DType::int8}.at(from(0, 2)),
                      .gradient_dtype = coin() ? DType::bf16 : DType::f32,
                      .offload_optimizer = coin(),
                      .reduction = coin() ? Reduction::ordered : Reduction::native}},
        from(1, 5)};
    CAPTURE(trial);
    const std::vector<Seen> seen =
        on_ranks(shape.ranks, [&](Communicator& ranks) { return take_two_steps(shape, ranks); });
    for (int rank = 0; rank < shape.ranks; ++rank) {
      const Footprint planned = shape.footprint(rank);
      REQUIRE(seen[rank].finite);
      REQUIRE(seen[rank].calls == collective_calls(shape.sharding(rank)));
      REQUIRE(seen[rank].taken == planned.arena);
      REQUIRE(seen[rank].allocated_bytes == planned.arena.total_bytes());
      REQUIRE(seen[rank].pinned_bytes == planned.arena.total_pinned_bytes());
      REQUIRE(planned.device_bytes() <= shape.footprint(std::max(rank - 1, 0)).device_bytes());
    }
    // The losses and the norm's sums travel too.
    const int64_t unplanned = seen[0].sent_bytes - traffic_of(shape).rank.total_bytes();
    REQUIRE(std::abs(unplanned) <= 8 * (model.parameters.layout.grains() + 24));
  }
}

Capacity capacity_of(int64_t bytes) { return {MemoryLimit{bytes, 0, "is free"}}; }

TEST_CASE("every remedy fits, and needs each of its changes", "[planning]") {
  const BaseModel model = llama_7b();
  const ScratchFolder folder;
  const Path file = folder.write(
      "train.cfg",
      "base_model: m\nsequence_len: 4096\nmicro_batch_size: 8\noptimizer_state: fp32\nzero_stage: 1");
  const auto shape_with = [&](const std::vector<std::string>& flags, int ranks) {
    std::vector<Override> overrides;
    overrides.reserve(flags.size());
    for (const std::string& flag : flags) {
      overrides.push_back({flag.substr(2, flag.find('=') - 2), flag.substr(flag.find('=') + 1)});
    }
    return RunShape{&model, load_config(file, overrides, RequiredKeys::base_model), ranks, DeviceKind::cuda};
  };
  const int ranks = GENERATE(1, 8);
  const Capacity capacity = capacity_of(GENERATE(16, 40, 80) * gibi);
  const std::vector<Remedy> remedies = find_remedies(shape_with({}, ranks), capacity);
  REQUIRE(!remedies.empty());
  for (const Remedy& remedy : remedies) {
    CAPTURE(remedy.describe(ranks));
    const Footprint footprint = shape_with(remedy.flags, remedy.ranks).footprint();
    CHECK(footprint.device_bytes() == remedy.device_bytes);
    CHECK(capacity.fit(footprint) == Fit::yes);
    for (const std::string& flag : remedy.flags) {
      if (flag.starts_with("--global_batch_size")) continue;
      std::vector<std::string> others = remedy.flags;
      std::erase(others, flag);
      CHECK(capacity.fit(shape_with(others, remedy.ranks).footprint()) != Fit::yes);
    }
  }
}

TEST_CASE("a host that is too small for the offloaded state is named", "[planning]") {
  const BaseModel model = llama_7b();
  const RunShape shape{&model, {.sharding = {.offload_optimizer = true}}, 1, DeviceKind::cuda};
  const Capacity capacity{MemoryLimit{80 * gibi, 0, "on the GPU"}, MemoryLimit{8 * gibi, 0, "on the host"}};
  CHECK_THAT(refusal_of([&] { require_fit(shape, capacity, {}); }),
             ContainsSubstring("25.1 GiB of host memory, and the limit is 8.0 GiB (on the host)") &&
                 ContainsSubstring("--offload_optimizer=false"));
}

TEST_CASE("NCCL's memory counts once: as estimated in a plan, and as measured in a run", "[planning]") {
  const BaseModel model = llama_7b();
  RunShape shape{&model, {.sharding = {.zero_stage = 2}}, 8, DeviceKind::cuda};
  const Footprint ordered = shape.footprint();
  CHECK(ordered.nccl_bytes >= 3'300'000'000);  // As NCCL's users have measured for an all-to-all on 8 GPUs.
  Capacity capacity = capacity_of(ordered.device_bytes() + (3 * gibi));
  CHECK(capacity.fit(ordered) == Fit::no);
  CHECK_THAT(capacity.compare(ordered), ContainsSubstring("plus about 3.8 GiB for NCCL"));
  capacity.measured_nccl_estimate = ordered.nccl_bytes;
  CHECK(capacity.fit(ordered) == Fit::yes);
  shape.config.sharding.reduction = Reduction::native;
  CHECK(shape.footprint().nccl_bytes < ordered.nccl_bytes);
  shape.ranks = 1;
  CHECK(shape.footprint().nccl_bytes == 0);
}

TEST_CASE("the chosen micro-batch fits, and fills a step's rounds evenly", "[planning]") {
  const BaseModel model = llama_7b();
  RunShape shape{
      &model, {.data = {.sequence_len = 1024}, .sharding = {.zero_stage = 3}}, 8, DeviceKind::cuda};
  CHECK(choose_micro_batch_size(shape, capacity_of(gibi)) == 1);
  CHECK(choose_micro_batch_size(shape, capacity_of(48 * gibi)) == 8);
  CHECK(choose_micro_batch_size(shape, capacity_of(4000 * gibi)) == 16);
  shape.config.batch.global_batch_size = 80;
  CHECK(choose_micro_batch_size(shape, capacity_of(48 * gibi)) == 5);
  CHECK(choose_micro_batch_size(shape, capacity_of(4000 * gibi)) == 10);
}

TEST_CASE("an estimate hides traffic behind compute only as far as there is any", "[planning]") {
  const BaseModel model = llama_7b();
  const RunShape shape{&model,
                       {.data = {.sequence_len = 1024},
                        .batch = {.gradient_accumulation_steps = 4},
                        .sharding = {.zero_stage = GENERATE(0, 1, 2, 3)}},
                       8};
  const Estimate fast = estimate_step(shape, {1e14, 1e15, 1e15});
  CHECK_THAT(fast.step_s, WithinRel(6 * 6.74e9 * 4096 / 1e14, 0.02));
  // One host sends nothing over the network, and two do.
  CHECK(estimate_step(shape, {1e14, 1e8, 1e15}).step_s == fast.step_s);
  RunShape spread = shape;
  spread.hosts = Hosts::of_size(4);
  CHECK(estimate_step(spread, {1e14, 1e8, 1e15}).step_s > 10 * fast.step_s);
  const Estimate slow = estimate_step(shape, {1e14, 1e15, 1e8});
  CHECK(slow.step_s >= slow.traffic_s);
  CHECK(slow.step_s < slow.traffic_s + slow.compute_s);
}

TEST_CASE("the limits of control groups count, less what the kernel can reclaim", "[planning]") {
  const ScratchFolder root;
  const auto write = [&](const std::string& name, std::string_view text) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    root.write(name, text);
  };
  const auto free_bytes = [&] {
    std::vector<int64_t> bytes;
    for (const MemoryPool& pool : memory_pools(root.path())) {
      bytes.insert(bytes.end(), {pool.free_bytes, pool.swap_bytes});
    }
    return bytes;
  };
  CHECK(free_bytes().empty());
  write("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:  10 kB\nSwapFree: 1 kB\n");
  SECTION("version 2, with the limit on a parent") {
    write("proc/self/cgroup", "0::/job/task\n");
    write("sys/fs/cgroup/job/task/memory.max", "max\n");
    write("sys/fs/cgroup/job/memory.max", "5000\n");
    write("sys/fs/cgroup/job/memory.swap.max", "0\n");
    write("sys/fs/cgroup/job/memory.current", "4900\n");
    write("sys/fs/cgroup/job/memory.stat", "anon 900\ninactive_file 3000\nactive_file 1000\n");
    CHECK(free_bytes() == std::vector<int64_t>{10240, 1024, 4100, 0});
  }
  SECTION("version 1, in a container that sees only its own group") {
    write("proc/self/cgroup", "5:cpu:/docker/a\n4:memory:/docker/a\n");
    write("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n");
    write("sys/fs/cgroup/memory/memory.usage_in_bytes", "2000\n");
    write("sys/fs/cgroup/memory/memory.stat", "total_inactive_file 500\n");
    CHECK(free_bytes() == std::vector<int64_t>{10240, 1024, 5500, 1024});
  }
}

TEST_CASE("sizes are read as people type them", "[planning]") {
  CHECK(parse_bytes("80GiB") == 80 * gibi);
  CHECK(parse_bytes("1.5 tb") == 1'500'000'000'000);
  CHECK(parse_bytes("512M") == 512 * mebi);
  CHECK(parse_bytes("64Gi") == 64 * gibi);
  for (const char* wrong : {"", "GiB", "-1G", "nan", "inf", "1e30", "8 gigs", "1,5GB"}) {
    CHECK(!parse_bytes(wrong));
  }
}

}  // namespace
}  // namespace zrun::test
