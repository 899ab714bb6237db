#include <random>

#include "checkpoint/deepspeed/export.h"
#include "checkpoint/deepspeed/partition.h"
#include "checkpoint/deepspeed/step_folder.h"
#include "checkpoint/torch/zip.h"
#include "test/support/checks.h"
#include "test/support/files_in_memory.h"
#include "test/support/scratch_folder.h"
#include "test/support/torch_archives.h"

namespace zrun::test {
namespace {

using namespace deepspeed;

void flip(std::string& bytes, int64_t bit) {
  bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ (1 << (bit % 8)));
}

// A state whose values follow from their place.
class MadeUpState final : public SavedState {
 public:
  explicit MadeUpState(int64_t step = 7, bool bf16 = true) {
    facts.mutable_progress()->set_step(step);
    facts.mutable_progress()->set_updates(step);
    facts.mutable_progress()->set_next_learning_rate(3e-4);
    facts.mutable_run()->set_global_batch_size(12);
    const std::map<std::string, std::string> settings{{"adam_beta1", "0.9"},
                                                      {"adam_beta2", "0.95"},
                                                      {"adam_epsilon", "1e-08"},
                                                      {"bf16", bf16 ? "true" : "false"},
                                                      {"weight_decay", "0.1"}};
    for (const auto& [name, value] : settings) {
      proto::Setting& setting = *facts.mutable_run()->add_settings();
      setting.set_name(name);
      setting.set_value(value);
    }
  }

  MadeUpState& add(const std::string& name, const Shape& shape, bool frozen = false) {
    proto::TensorRecord& tensor = *facts.add_tensors();
    tensor.set_name(name);
    tensor.mutable_shape()->Assign(shape.begin(), shape.end());
    tensor.set_frozen(frozen);
    return *this;
  }

  const Path& folder() const override { return folder_; }
  const proto::Manifest& manifest() const override { return facts; }
  std::string read_whole_file(std::string_view name) override { throw InputError("no {}", name); }
  std::vector<Damage> verify(const Verification& /*how*/) override { return {}; }

  void read(const std::string& tensor, StateField field, int64_t element, std::span<float> values) override {
    const auto record = std::ranges::find(facts.tensors(), tensor, &proto::TensorRecord::name);
    for (float& value : values) {
      value = static_cast<float>((element++ * 1009) + ((record - facts.tensors().begin()) * 31) + field +
                                 (facts.progress().step() * 5));
      if (record->frozen()) value = field == proto::TensorPart::MASTER ? widen(round_to_bf16(value)) : 0;
    }
  }

  proto::Manifest facts;

 private:
  Path folder_ = "made-up";
};

MadeUpState small_state(int64_t step = 7) {
  MadeUpState state(step);
  state.add("a", {3, 5}).add("b", {7}).add("c", {2, 2}, true);
  return state;
}

std::vector<float> values_of(SavedState& state, const std::string& tensor, StateField field, Range elements) {
  std::vector<float> values(elements.size(), -1);
  state.read(tensor, field, elements.begin, values);
  return values;
}

// All that a caller can learn.
std::string summary_of(SavedState& state) {
  std::string summary = state.manifest().SerializeAsString();
  for (const proto::TensorRecord& tensor : state.manifest().tensors()) {
    for (const StateField field : shard_fields) {
      const std::vector<float> values =
          values_of(state, tensor.name(), field, {0, info_of(tensor).elements()});
      summary.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
    }
  }
  return summary;
}

std::string refusal_to_open(FileSystem& files, const Path& folder = "run") {
  return refusal_of([&] { open_checkpoint(files, folder); });
}

TEST_CASE("an export comes back the same, in any stage, at any ranks and from any element",
          "[deepspeed_files]") {
  for (int seed = 0; seed < 150; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    MadeUpState state(draw(random, 1, 9), draw(random, 0, 1) == 1);
    state.facts.mutable_progress()->set_updates(draw(random, 1, state.facts.progress().step()));
    for (int64_t index = draw(random, 0, 8); index >= 0; --index) {
      Shape shape(index == 0 ? 2 : draw(random, 0, 3));  // Only a matrix can carry the weight decay.
      std::ranges::generate(shape, [&] { return draw(random, 1, 7); });
      state.add(fmt::format("t{}", index), shape, index > 0 && draw(random, 0, 3) == 0);
    }
    int64_t done_bytes = 0;
    const ExportOptions options{.ranks = static_cast<int>(draw(random, 1, seed % 10 == 0 ? 150 : 9)),
                                .stage = 1 + (seed % 3),
                                .single_group = draw(random, 0, 1) == 1,
                                .sub_group_size = draw(random, 0, 40),
                                .progress = [&](int64_t done, int64_t total) {
                                  expect(done >= done_bytes && done <= total, "steady progress");
                                  done_bytes = done;
                                }};
    FilesInMemory files;
    write(state, files, "run", options);
    CHECK(files.unsynced.empty());
    int64_t written_bytes = 0;
    for (const auto& file : files.contents) written_bytes += std::ssize(file.second);
    CHECK(written_bytes <= exported_bytes(state, options));

    const auto copy = open_checkpoint(files, "run");
    CHECK(copy->verify({}).empty());
    proto::Manifest expected = state.facts;
    expected.mutable_run()->set_ranks(options.ranks);
    expected.mutable_run()->set_zero_stage(options.stage);
    expected.mutable_run()->set_deepspeed_version("0.19.6");
    *expected.mutable_files() = copy->manifest().files();
    REQUIRE(copy->manifest().SerializeAsString() == expected.SerializeAsString());
    for (const proto::TensorRecord& tensor : state.facts.tensors()) {
      const int64_t elements = info_of(tensor).elements();
      const int64_t first = draw(random, 0, elements);
      for (const StateField field : shard_fields) {
        for (const Range part : {Range{0, elements}, Range{first, draw(random, first, elements)}}) {
          REQUIRE(values_of(*copy, tensor.name(), field, part) ==
                  values_of(state, tensor.name(), field, part));
        }
      }
    }
  }
}

TEST_CASE("1,024 ranks need few open files", "[deepspeed_files]") {
  MadeUpState state;
  state.add("a", {100, 50}).add("b", {3000}, true);
  FilesInMemory files;
  write(state, files, "run", {.ranks = 1024, .stage = GENERATE(2, 3)});
  const auto copy = open_checkpoint(files, "run");
  CHECK(copy->verify({}).empty());
  CHECK(values_of(*copy, "a", shard_fields[2], {0, 5000}) ==
        values_of(state, "a", shard_fields[2], {0, 5000}));
  CHECK(values_of(*copy, "b", shard_fields[0], {0, 3000}) ==
        values_of(state, "b", shard_fields[0], {0, 3000}));
  CHECK(files.most_open <= 64);
}

TEST_CASE("an export is cut as DeepSpeed cut the same model", "[deepspeed_files]") {
  const auto shares = [](std::string_view fixture, const ExportOptions& options) {
    const auto state = open_checkpoint(local_files(), source_path("test/fixtures/deepspeed") / fixture);
    std::vector<int64_t> sizes;
    for (const FlatGroup& group : lay_out_export(*state, options).flat_groups) sizes.push_back(group.share);
    return sizes;
  };
  CHECK(shares("zero1-world5", {.ranks = 5, .stage = 1}) == std::vector<int64_t>{10'184, 46});
  CHECK(shares("zero1-world5", {.ranks = 5, .single_group = true}) == std::vector<int64_t>{10'228});
  CHECK(shares("zero3-world3-frozen", {.ranks = 3, .stage = 3, .sub_group_size = 5000}) ==
        std::vector<int64_t>{5604, 5852, 4578, 77});
  CHECK(shares("zero3-world3-frozen", {.stage = 3, .sub_group_size = 0}).size() == 29);
  CHECK_THAT(refusal_of([&] { shares("zero1-world5", {.stage = 0}); }), ContainsSubstring("stage 1, 2 or 3"));
  CHECK_THAT(refusal_of([&] { shares("zero1-world5", {.ranks = 0}); }), ContainsSubstring("0 ranks"));
}

TEST_CASE("an export lists tensors in the order of the transformers module", "[deepspeed_files]") {
  const std::vector<std::string> names{"model.embed_tokens.weight",
                                       "model.layers.2.self_attn.q_proj.weight",
                                       "model.layers.2.self_attn.q_proj.bias",
                                       "model.layers.2.self_attn.k_norm.weight",
                                       "model.layers.2.input_layernorm.weight",
                                       "model.layers.10.mlp.up_proj.weight",
                                       "model.norm.weight",
                                       "lm_head.weight"};
  MadeUpState state;
  for (const std::string& name : names | std::views::reverse) state.add(name, {1});
  CHECK(std::ranges::equal(lay_out_export(state, {}).tensors, names, {}, &TensorInfo::name));
}

// Flips each of `bits` in turn. It must be caught and the file named, or else change nothing that is read.
void check_flips(FilesInMemory& files, const std::string& name, const std::vector<int64_t>& bits) {
  const std::string sound = summary_of(*open_checkpoint(files, "run"));
  for (const int64_t bit : bits) {
    CAPTURE(name, bit);
    flip(files.contents[name], bit);
    std::string summary;
    const std::string defect = refusal_of([&] {
      const auto state = open_checkpoint(files, "run");
      const int shares = 1 + static_cast<int>(bit % 3);
      for (int share = 0; share < shares; ++share) {
        for (const Damage& damage :
             state->verify({Verification::Scope::what_reading_leaves, share, shares})) {
          throw InputError("{}", damage.message);
        }
      }
      summary = summary_of(*state);
    });
    REQUIRE((defect.starts_with(name) || summary == sound));
    flip(files.contents[name], bit);
  }
}

TEST_CASE("a flipped bit anywhere in an export is caught, or cannot matter", "[deepspeed_files]") {
  MadeUpState state = small_state();
  FilesInMemory files;
  write(state, files, "run", {.stage = 3});
  for (const std::string& name : {shard_name(true, 0), model_file_name(3, 0)}) {
    const std::string path = "run/global_step7/" + name;
    const ZipEntry pickle = read_zip_directory(StringFile(files.contents[path]), path).back();
    std::vector<int64_t> bits;
    for (int64_t bit = 0; bit < std::ssize(files.contents[path]) * 8; ++bit) {
      // One CRC covers the pickle, so a sample of it will do.
      if (bit / 8 < pickle.bytes.begin || bit / 8 >= pickle.bytes.end || bit % 101 == 0) bits.push_back(bit);
    }
    check_flips(files, path, bits);
  }
}

TEST_CASE("flipped bits in DeepSpeed's own files are caught, or cannot matter", "[deepspeed_files]") {
  FilesInMemory files;
  files.copy_from_disk(
      source_path("test/fixtures/deepspeed") / GENERATE("zero1-world5", "zero3-world3-frozen"), "run");
  std::mt19937 random(1);
  for (const std::string& name : files.list("run/global_step3")) {
    const std::string path = "run/global_step3/" + name;
    const int64_t size = std::ssize(files.contents[path]);
    const std::vector<ZipEntry> entries = read_zip_directory(StringFile(files.contents[path]), path);
    std::vector<int64_t> bits;
    for (int round = 0; round < 10; ++round) {
      const ZipEntry& entry = entries[draw(random, 0, std::ssize(entries) - 1)];
      const Range directory{entries.back().bytes.end, size};
      const Range descriptor = Range{0, 16}.shifted(entry.bytes.end);
      for (const Range bytes :
           {Range{0, size}, Range{0, 30}.shifted(entry.header_offset), descriptor, directory}) {
        bits.push_back(draw(random, bytes.begin * 8, (bytes.end * 8) - 1));
      }
    }
    check_flips(files, path, bits);
  }
}

TEST_CASE("a sound archive with a garbled pickle is read or refused, and nothing worse",
          "[deepspeed_files]") {
  MadeUpState state = small_state();
  FilesInMemory files;
  write(state, files, "run", {.ranks = 2, .stage = GENERATE(2, 3)});
  const std::vector<std::string> names = files.list("run/global_step7");
  std::mt19937 random(1);
  int refused = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string& archive = files.contents["run/global_step7/" + names[round % names.size()]];
    const std::string sound = archive;
    edit_pickle(archive,
                [&](std::string& bytes) { flip(bytes, draw(random, 0, (std::ssize(bytes) * 8) - 1)); });
    refused += refusal_of([&] { summary_of(*open_checkpoint(files, "run")); }) != "(accepted)" ? 1 : 0;
    archive = sound;
  }
  CHECK(refused > 1000);
}

TEST_CASE("the shares of a verification report steady progress through all bytes", "[deepspeed_files]") {
  const auto state = open_checkpoint(local_files(), source_path("test/fixtures/deepspeed/zero2-world5-tied"));
  int64_t unverified_bytes = 0;
  for (const proto::FileRecord& file : state->manifest().files()) unverified_bytes += file.size();
  const int shares = GENERATE(1, 4, 50);
  for (int share = 0; share < shares; ++share) {
    int64_t done_bytes = 0;
    const auto progress = [&](int64_t done, int64_t total) {
      CHECK((done >= done_bytes && done <= total));
      done_bytes = done;
    };
    CHECK(state->verify({.share = share, .shares = shares, .progress = progress}).empty());
    unverified_bytes -= done_bytes;
  }
  CHECK(unverified_bytes == 0);
}

TEST_CASE("a checkpoint is found from its parent, with or without `latest`, or from its own folder",
          "[deepspeed_files]") {
  FilesInMemory files;
  MadeUpState newer = small_state(10);
  MadeUpState older = small_state(7);
  write(newer, files, "run", {});
  write(older, files, "run", {});
  files.contents["run/config.json"] = "{}";
  files.contents["run/latest"] += "\n";
  const auto step_of = [&](const Path& folder) {
    return open_checkpoint(files, folder)->manifest().progress().step();
  };

  CHECK(step_of("run") == 7);
  CHECK(step_of("run/global_step10") == 10);
  CHECK(open_checkpoint(files, "run/global_step10/")->read_whole_file("config.json") == "{}");
  CHECK_THAT(refusal_of([&] { open_checkpoint(files, "run")->read_whole_file("tokenizer.json"); }),
             ContainsSubstring("has no tokenizer.json"));
  for (const std::string tag : {"global_step8", "../run/global_step7", ""}) {
    files.contents["run/latest"] = tag;
    CHECK_THAT(refusal_to_open(files), ContainsSubstring("not a folder beside it"));
  }
  files.remove_all("run/latest");
  CHECK_THAT(refusal_to_open(files), ContainsSubstring("2 global_step folders; name one"));
  files.remove_all("run/global_step7");
  CHECK(step_of("run") == 10);
}

TEST_CASE("an incomplete or mixed folder is refused, and the file named", "[deepspeed_files]") {
  const int stage = GENERATE(2, 3);
  FilesInMemory files;
  MadeUpState state = small_state(7);
  MadeUpState later = small_state(8);
  MadeUpState larger = small_state(7).add("d", {9});
  write(state, files, "run", {.ranks = 3, .stage = stage});
  write(later, files, "later", {.ranks = 3, .stage = stage});
  write(larger, files, "larger", {.ranks = 3, .stage = stage});
  write(state, files, "wider", {.ranks = 4, .stage = stage});
  const auto sound = files.contents;
  const auto refusal_with = [&](const std::string& name, const std::optional<std::string>& bytes) {
    files.contents = sound;
    files.remove_all("run/global_step7/" + name);
    if (bytes) files.contents["run/global_step7/" + name] = *bytes;
    const std::string message = refusal_to_open(files);
    CHECK_THAT(message, ContainsSubstring(name));
    return message;
  };

  for (const std::string& name : {shard_name(true, 0), shard_name(true, 2), model_file_name(stage, 1)}) {
    CHECK_THAT(refusal_with(name, std::nullopt), ContainsSubstring("is missing"));
    CHECK_THAT(refusal_with(name, sound.at("run/global_step7/" + name).substr(0, 900)),
               ContainsSubstring("truncated"));
    CHECK_THAT(refusal_with(name, sound.at("later/global_step8/" + name)), ContainsSubstring(" at step"));
    CHECK_THAT(refusal_with(name, sound.at("larger/global_step7/" + name)),
               ContainsSubstring("not from the same checkpoint"));
  }
  CHECK_THAT(refusal_with(shard_name(true, 3), sound.at("wider/global_step7/" + shard_name(true, 3))),
             ContainsSubstring("with 3 ranks"));
  CHECK_THAT(refusal_with(shard_name(true, 1), sound.at("run/global_step7/" + shard_name(true, 0))),
             ContainsSubstring("rank 0 under another name"));
}

TEST_CASE("a batch size that no run could have had at its step counts as unknown", "[deepspeed_files]") {
  FilesInMemory files;
  MadeUpState state = small_state(mebi * mebi);
  state.facts.mutable_run()->set_global_batch_size(mebi);
  write(state, files, "run", {});
  CHECK(open_checkpoint(files, "run")->manifest().run().global_batch_size() == 0);
}

TEST_CASE("other kinds of checkpoint are refused by their kind", "[deepspeed_files]") {
  FilesInMemory files;
  MadeUpState state = small_state();
  write(state, files, "run", {});
  const auto sound = files.contents;
  const std::map<std::string, std::string> kinds{
      {"mp_rank_01_model_states.pt", "tensor or pipeline parallelism"},
      {"layer_01-model_states.pt", "pipeline parallelism"},
      {"layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"},
      {"zero/optimizer_state.pt", "universal"},
      {"offloaded_tensors/rank0/0.swp", "NVMe"},
      {shard_name(false, 0), "with and without the prefix"}};
  for (const auto& [name, kind] : kinds) {
    files.contents["run/global_step7/" + name] = "";
    CHECK_THAT(refusal_to_open(files), ContainsSubstring(kind));
    files.contents = sound;
  }

  const std::string shard = "run/global_step7/" + shard_name(true, 0);
  replace_in_pickle(files.contents[shard], "exp_avg_sq", "square_avg");
  CHECK_THAT(refusal_to_open(files), ContainsSubstring("another optimizer than Adam"));
  files.remove_all(shard);
  CHECK_THAT(refusal_to_open(files), ContainsSubstring("no ZeRO shards"));
}

}  // namespace
}  // namespace zrun::test
