#include <random>
#include <set>

#include "checkpoint/weight_digest.h"
#include "cli/merge/merge.h"
#include "data/packing.h"
#include "runtime/train/setup/step_plan.h"
#include "test/support/checks.h"
#include "test/support/failing_files.h"
#include "test/support/scratch_folder.h"
#include "test/support/volatile_files.h"

namespace zrun::test {
namespace {

TEST_CASE("each sample goes into the first pack of its group with room", "[data]") {
  std::mt19937 random(GENERATE(1, 2, 3, 4, 5, 6, 7, 8));
  const auto up_to = [&](int64_t most) { return std::uniform_int_distribution<int64_t>(1, most)(random); };
  const int64_t capacity = up_to(50);
  const PackingOptions options{up_to(6), up_to(80)};
  std::vector<int64_t> lengths(up_to(200));
  for (int64_t& length : lengths) length = up_to(capacity);

  std::vector<Pack> want;
  std::vector<int64_t> room;
  size_t group_start = 0;
  for (int64_t position = 0; position < std::ssize(lengths); ++position) {
    if (position % options.group_samples == 0) group_start = want.size();
    size_t pack = group_start;
    while (pack < want.size() &&
           (room[pack] < lengths[position] || std::ssize(want[pack]) == options.most_samples)) {
      ++pack;
    }
    want.resize(std::max(want.size(), pack + 1));
    room.resize(want.size(), capacity);
    want[pack].push_back(position);
    room[pack] -= lengths[position];
  }
  EpochPacks packs(
      std::ssize(lengths), [&](int64_t position) { return lengths[position]; }, capacity, options);
  REQUIRE(packs.size() == std::ssize(want));
  for (int64_t index = packs.size(); index-- > 0;) CHECK(packs.at(index) == want[index]);
}

TEST_CASE("epochs of different lengths have their own steps", "[sharding]") {
  const StepPlan::SamplesInEpoch samples_in = [](int64_t epoch) { return 4 + (3 * epoch); };
  const StepPlan plan({.batch = {.num_epochs = 2.4}}, samples_in, 2);
  CHECK(plan.total_steps() == 2 + 4 + 2);
  CHECK(plan.positions(6) == Range{6, 7});
  CHECK(plan.epochs_done(8) == 2.4);
  CHECK(plan.epochs_begun_at_end() == 3);
  for (int64_t step = 1; step <= 8; ++step) {
    CHECK(plan.saves_after(step) == (step == 2 || step == 6 || step == 8));
  }
  CHECK(StepPlan({.batch = {.max_steps = 1'000'000'000'000}}, samples_in, 2).epoch_index(7) == 2);
}

TEST_CASE("fp16 keeps each of its values, and rounds ties to even", "[core]") {
  const auto widened = [](uint16_t bits) {
    float value = 0;
    decode_floats(DType::f16, std::as_bytes(std::span(&bits, 1)), {&value, 1});
    return value;
  };
  const auto rounded = [](float value) {
    uint16_t bits = 0;
    encode_floats(DType::f16, {&value, 1}, std::as_writable_bytes(std::span(&bits, 1)));
    return bits;
  };
  int wrong = 0;
  for (uint16_t bits = 0; bits < 0x7bff; ++bits) {
    const float tie = (widened(bits) + widened(bits + 1)) / 2;
    const bool right = rounded(-widened(bits)) == (bits | 0x8000) && rounded(tie) == bits + (bits % 2) &&
                       rounded(std::nextafter(tie, 0.0F)) == bits &&
                       rounded(std::nextafter(tie, 1e9F)) == bits + 1;
    wrong += right ? 0 : 1;
  }
  CHECK(wrong == 0);
  CHECK(rounded(65519.0F) == 0x7bff);
  CHECK(rounded(65520.0F) == 0x7c00);
}

TEST_CASE("one value that is not finite is found wherever it lies", "[core]") {
  for (const DType type : {DType::bf16, DType::f32}) {
    for (int64_t count = 1; count <= 9; ++count) {
      const auto is_finite = [&](int64_t index, float value) {
        std::vector<float> values(count, -3e38F);
        values[index] = value;
        std::vector<std::byte> bytes(stored_bytes(type, count));
        encode_floats(type, values, bytes);
        return all_finite(type, bytes);
      };
      for (int64_t index = 0; index < count; ++index) {
        CHECK((is_finite(index, 3e38F) && is_finite(index, -0.0F)));
        CHECK(!(is_finite(index, INFINITY) || is_finite(index, -INFINITY) || is_finite(index, NAN)));
      }
    }
  }
}

std::string merge_golden_adapter(FileSystem& files, const Path& target) {
  Feedback silent(Console{});
  merge_adapter(files, AdapterFiles(files, source_path("test/fixtures/models/llama-lora")),
                {source_path("test/fixtures/models/llama"), target}, silent);
  return read_file(local_files(), target / "model.safetensors", mebi);
}

TEST_CASE("a merge that fails or is killed at any point does not load, and finishes on a rerun", "[saving]") {
  const ScratchFolder folder;
  const std::string want = merge_golden_adapter(local_files(), folder.path() / "whole");
  const auto fault = GENERATE(FailingFiles::Fault::broken, FailingFiles::Fault::full);
  for (int64_t operation = 0;; ++operation) {
    CAPTURE(operation);
    const Path target = folder.path() / std::to_string(operation);
    FailingFiles files({operation, gibi}, fault);
    try {
      merge_golden_adapter(files, target);
    } catch (const SystemError&) {
      if (files.exists(target / "config.json")) {
        REQUIRE(read_file(files, target / "model.safetensors", mebi) == want);
      }
    }
    REQUIRE(merge_golden_adapter(local_files(), target) == want);
    REQUIRE(local_files().list(target) == local_files().list(folder.path() / "whole"));
    if (!files.has_failed()) break;
  }
}

TEST_CASE("a merge that loses power at any point does not load, and finishes on a rerun", "[saving]") {
  const ScratchFolder folder;
  VolatileFiles files(folder.path());
  const std::string want = merge_golden_adapter(files, folder.path() / "merged");
  const std::vector<VolatileFiles::Image> history = files.history();
  for (const VolatileFiles::Image& image : std::set(history.begin(), history.end())) {
    if (image.contains("merged/config.json")) REQUIRE(image.at("merged/model.safetensors") == want);
    const ScratchFolder rebooted;
    for (const auto& [path, bytes] : image) {
      local_files().make_folders(rebooted.path() / path.parent_path());
      rebooted.write(path.string(), bytes);
    }
    REQUIRE(merge_golden_adapter(local_files(), rebooted.path() / "merged") == want);
  }
}

}  // namespace
}  // namespace zrun::test
