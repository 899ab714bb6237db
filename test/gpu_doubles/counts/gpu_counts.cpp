// Prints as JSON what zrun asks of a GPU, by running the real code on the emulated runtime at real sizes.
//   gpu_counts step CONFIG                            launches and bytes of one training step, by operation
//   gpu_counts attention TOKENS HEADS KV_HEADS SIZE   each launch of attention's two passes over one sample

#include <dlfcn.h>
#include <nvtx3/nvToolsExt.h>

#include <numeric>

#include "compute/check/full_size.h"
#include "core/json.h"
#include "runtime/session/inputs/tuned_model.h"
#include "runtime/session/planning/run_shape.h"
#include "test/gpu_doubles/counts/traffic.h"
#include "test/gpu_doubles/observer.h"

namespace zrun::emulated {
namespace {

struct Tally {
  int64_t launches = 0;
  double bytes = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tally, launches, bytes)

// Leaves out the bytes of matmuls and attention.
class StepObserver final : public Observer {
 public:
  std::function<void()> on_kernel(Kernel kernel) override {
    Tally& tally = count_launch();
    if (std::string_view(profiled_range).starts_with("Attention")) return [] {};
    return [&tally, sampled = std::move(kernel)] { tally.bytes += measure_traffic(sampled); };
  }
  void on_matmul() override { count_launch(); }
  void on_copy(size_t bytes) override { count_launch().bytes += 2 * static_cast<double>(bytes); }

  void on_async_load(const void* global, size_t bytes) override { note_read(global, bytes); }

  // The streams must be idle.
  Json take() { return std::exchange(by_operation_, {}); }

 private:
  Tally& count_launch() {
    Tally& tally = by_operation_[profiled_range];
    ++tally.launches;
    return tally;
  }

  std::map<std::string, Tally> by_operation_;
};

// Every sample has the full length, and every token is trained.
class FullBatches final : public Objective {
 public:
  explicit FullBatches(const RunShape& shape) : shape_(shape) {}

  int64_t micro_batches() const override { return shape_.micro_batches(); }
  float scale() const override { return 1; }
  MicroBatch micro_batch(int64_t index) const override {
    MicroBatch batch;
    std::vector<int32_t> tokens(shape_.config.data.sequence_len);
    uint32_t draws = 0;
    for (int64_t sample = 0; sample < shape_.config.batch.micro_batch_size; ++sample) {
      for (int32_t& token : tokens) {
        token = static_cast<int32_t>(random_bits(mix64(index + 1), draws++).first %
                                     shape_.model->spec.vocabulary);
      }
      batch.add_sample(tokens, tokens);
    }
    return batch;
  }

 private:
  const RunShape& shape_;
};

Json count_step(const Path& config_file) {
  const Config config = load_config(config_file, {}, RequiredKeys::base_model);
  const TunedModel model = describe_tuned_model(config, config.model.base_model, [](const Message&) {});
  const RunShape shape{&model, config, 1, DeviceKind::cuda};
  const std::unique_ptr<Communicator> job = make_single_rank_communicator();
  StepObserver counter;
  observer = &counter;
  const Hardware hardware(make_cuda_device(), *job);
  Session session(hardware, model, shape.replica_options());
  const auto finish_phase = [&] {
    session.engine().finish();
    return counter.take();
  };
  finish_phase();
  session.forward_backward(FullBatches(shape));
  Json counts{{"micro_batches", shape.micro_batches()}, {"passes", finish_phase()}};
  const AdamWSettings settings;
  session.step(settings.by_parameter(session.layout(), 1e-4), settings.norm_limit());
  counts["update"] = finish_phase();
  return counts;
}

class AttentionObserver final : public Observer {
 public:
  std::function<void()> on_kernel(Kernel kernel) override {
    const std::string operation = profiled_range;
    if (!operation.starts_with("Attention")) return [] {};
    return [this, operation, traced = std::move(kernel)] {
      std::vector<int64_t> multiplies(traced.blocks());
      for (size_t block = 0; block < multiplies.size(); ++block) {
        multiplies[block] = count_multiplies(traced, block);
      }
      Dl_info program{};
      dladdr(traced.function, &program);
      launches.push_back({{"operation", operation},
                          {"offset_in_program", static_cast<const char*>(traced.function) -
                                                    static_cast<const char*>(program.dli_fbase)},
                          {"threads", traced.shape.threads},
                          {"dynamic_shared_bytes", traced.shape.shared_bytes},
                          {"multiplies_by_block", multiplies}});
    };
  }
  void on_matmul() override {}
  void on_copy(size_t /*bytes*/) override {}

  Json launches = Json::array();
};

Json count_attention(const check::AttentionShape& shape) {
  AttentionObserver tracer;
  observer = &tracer;
  check::Bench bench(make_cuda_device());
  const op::AttentionBackward backward = check::random_attention(bench, DType::bf16, shape);
  bench.run(backward.forward);
  bench.run(backward);
  bench.stream().synchronize();
  return tracer.launches;
}

Json count(const std::vector<std::string>& words) {
  if (words.size() == 2 && words[0] == "step") return count_step(words[1]);
  if (words.size() == 5 && words[0] == "attention") {
    return count_attention(
        {1, std::stoll(words[1]), std::stoll(words[2]), std::stoll(words[3]), std::stoll(words[4])});
  }
  throw InputError("usage: gpu_counts step CONFIG, or gpu_counts attention TOKENS HEADS KV_HEADS HEAD_SIZE");
}

}  // namespace
}  // namespace zrun::emulated

int main(int count, char** words) {
  try {
    std::puts(zrun::emulated::count({words + 1, words + count}).dump().c_str());
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "gpu_counts: %s\n", error.what());
    return 1;
  }
}
