#include "compute/check/bench.h"
#include "compute/cuda/gpu.h"
#include "compute/cuda/native.h"
#include "test/support/checks.h"
#include "test/support/model_runs.h"
#include "test/support/setting.h"

namespace zrun::test {
namespace {

TEST_CASE("a model samples and learns on two GPUs as on a CPU", "[model_on_gpu]") {
  const Setting gpus("EMULATED_GPUS", "2");
  const auto history_on = [](int ranks, DeviceChoice device) {
    const ModelOptions options{
        .optimizer = {.stage = 3, .device = device}, .sequence_len = 12, .sampling_batch_size = 3};
    return on_models(ranks, tiny_model("mistral"), options, [](Model& model, Job& job) {
      // The emulator refuses the default stream.
      check::Bench caller(make_cuda_device({.index = job.rank()}));
      model.optimizer().use_stream(cuda::native_stream(caller.stream()));
      ModelHistory history;
      history.add_step(model, paired_prompts(2), {.max_new_tokens = 4, .top_p = 0.9});
      return history;
    });
  };
  const ModelHistory want = history_on(1, DeviceChoice::cpu).front();
  for (const ModelHistory& got : history_on(2, DeviceChoice::cuda)) {
    REQUIRE(got.responses == want.responses);
    CHECK_THAT(got.gradient_norms[0], WithinRel(want.gradient_norms[0], 1e-5));
    CHECK(got.largest_gap(want) < 1e-4);
  }
}

}  // namespace
}  // namespace zrun::test
