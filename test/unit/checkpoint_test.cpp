#include <catch2/generators/catch_generators_range.hpp>
#include <random>

#include "checkpoint/checkpoint_reader.h"
#include "checkpoint/folder_writer.h"
#include "checkpoint/model_weights.h"
#include "test/support/checks.h"
#include "test/support/scratch_folder.h"

namespace zrun::test {
namespace {

float value_of(int tensor, StateField field, int64_t element) {
  return static_cast<float>(((element * 7) + (int64_t{tensor} * 3) + field) % 251);  // Exact in bf16.
}

// Writes as `ranks` ranks would, each with an equal slice of every tensor.
void write_checkpoint(const Path& folder, const ModelFiles& model, int ranks) {
  proto::Manifest manifest;
  for (const TensorInfo& tensor : model.tensors) manifest.add_tensors()->set_name(tensor.name);
  for (int rank = 0; rank < ranks; ++rank) {
    RankState state{.rank = rank, .state_type = model.type};
    for (int tensor = 0; tensor < std::ssize(model.tensors); ++tensor) {
      const int64_t elements = model.tensors[tensor].elements();
      const Range slice{elements * rank / ranks, elements * (rank + 1) / ranks};
      if (!slice.empty()) state.slices.push_back({tensor, slice});
    }
    state.copy = [&](size_t slice, StateField field, Range part, std::span<std::byte> bytes) {
      const auto [tensor, elements, is_frozen] = state.slices[slice];
      std::vector<float> values(part.size());
      for (int64_t i = 0; i < part.size(); ++i) {
        values[i] = value_of(tensor, field, elements.begin + part.begin + i);
      }
      encode_floats(model.type, values, bytes);
    };
    FolderWriter writer(local_files(), folder);
    if (rank == 0) writer.create_model_files(model);
    writer.write_weights(model, state);
    writer.write_shard(model, state);
    writer.sync();
    merge_file_records(manifest, writer.record());
  }
  write_file(local_files(), folder / manifest_name, encode_manifest(manifest));
}

TEST_CASE("any stretch of a tensor reads back, whatever ranks and files it was written in", "[checkpoint]") {
  const ScratchFolder folder;
  const ModelFiles model({{"small", {2}}, {"large", {3, extent_elements - 5}}, {"last", {7, 9}}},
                         GENERATE(DType::f32, DType::bf16), GENERATE(kibi, gibi));
  write_checkpoint(folder.path(), model, GENERATE(1, 5));
  CheckpointReader reader(local_files(), folder.path());
  const WeightFiles weights = open_stored_weights(local_files(), folder.path());
  weights.require(model.tensors);

  std::mt19937 generator(1);
  for (int trial = 0; trial < 18; ++trial) {
    const int tensor = trial % 3;
    const StateField field =
        std::array{proto::TensorPart::WEIGHTS, proto::TensorPart::EXP_AVG, proto::TensorPart::EXP_AVG_SQ}.at(
            trial / 6);
    const TensorInfo& info = model.tensors[tensor];
    const auto first = static_cast<int64_t>(generator() % info.elements());
    std::vector<float> want(1 + (generator() % (info.elements() - first)));
    for (int64_t i = 0; i < std::ssize(want); ++i) want[i] = value_of(tensor, field, first + i);
    std::vector<float> got(want.size());
    reader.read(info.name, field, first, got);
    REQUIRE((got == want));
    if (field != proto::TensorPart::WEIGHTS) continue;
    weights.read(info.name, first, got);
    REQUIRE((got == want));
  }

  for (const proto::FileRecord& file : reader.manifest().files()) {
    std::map<int64_t, int64_t> sizes;
    for (const proto::Extent& extent : file.extents()) sizes[extent.offset()] = extent.size();
    int64_t end = 0;
    for (const auto& [offset, size] : sizes) REQUIRE(offset == std::exchange(end, offset + size));
    REQUIRE(std::cmp_equal(end, std::filesystem::file_size(folder.path() / file.name())));
  }
}

TEST_CASE("no flipped bit reaches the state, and the message names its file", "[checkpoint]") {
  const ScratchFolder folder;
  const ModelFiles model({{"only", {5}}}, DType::bf16);
  write_checkpoint(folder.path(), model, 2);
  const auto read_all = [&] {
    CheckpointReader reader(local_files(), folder.path());
    std::vector<float> values(15);
    reader.read("only", proto::TensorPart::MASTER, 0, std::span(values).subspan(0, 5));
    reader.read("only", proto::TensorPart::EXP_AVG, 0, std::span(values).subspan(5, 5));
    reader.read("only", proto::TensorPart::EXP_AVG_SQ, 0, std::span(values).subspan(10, 5));
    return values;
  };
  const std::vector<float> want = read_all();
  for (const std::string& name : local_files().list(folder.path())) {
    const std::string whole = read_file(local_files(), folder.path() / name, mebi);
    for (size_t byte = 0; byte < whole.size(); ++byte) {
      std::string damaged = whole;
      damaged[byte] = static_cast<char>(damaged[byte] ^ (1 << (byte % 8)));
      folder.write(name, damaged);
      try {
        const std::vector<float> got = read_all();
        REQUIRE(got == want);  // The bit was in a header, which a resume does not read.
      } catch (const InputError& error) {
        REQUIRE_THAT(error.what(), ContainsSubstring(name));
      }
    }
    folder.write(name, whole);
  }
}

TEST_CASE("a manifest with a valid hash is refused if no save could have written it", "[checkpoint]") {
  proto::Manifest manifest = read_manifest(local_files(), source_path("test/fixtures/checkpoint-v1/bf16"));
  proto::FileRecord& file = *manifest.mutable_files(0);
  const int defect = GENERATE(range(0, 11));
  CAPTURE(defect);
  switch (defect) {
    case 0: file.mutable_extents()->RemoveLast(); break;
    case 1: file.clear_extents(); break;
    case 2: *file.add_extents() = file.extents(0); break;
    case 3: file.mutable_extents(0)->set_size(INT64_MAX); break;
    case 4: file.set_size(INT64_MIN); break;
    case 5: file.set_name(".."); break;
    case 6: file.set_name(std::string("a\0b", 3)); break;
    case 7: file.set_name(manifest.files(1).name()); break;
    case 8: manifest.mutable_progress()->set_updates(INT64_MAX); break;
    case 9: manifest.mutable_progress()->set_tokens_total(-1); break;
    default:
      manifest.mutable_progress()->set_step(4 * gibi);
      manifest.mutable_run()->set_global_batch_size(4 * gibi);
  }
  CHECK_THAT(refusal_of([&] { decode_manifest(encode_manifest(manifest), "m"); }),
             ContainsSubstring("impossible"));
}

TEST_CASE("a manifest of any released version is read, and is written in the current one", "[checkpoint]") {
  const auto [sample, version] =
      GENERATE(table<std::string, uint32_t>({{"checkpoint-v1/bf16", 1},
                                             {"checkpoint-v2/int8", 2},
                                             {"checkpoint-v3-torch/checkpoint-3", 3},
                                             {"checkpoint-v4", 4}}));
  const Path folder = source_path("test/fixtures") / sample;
  proto::ManifestEnvelope envelope;
  REQUIRE(envelope.ParseFromString(read_file(local_files(), folder / manifest_name, mebi)));
  CHECK(envelope.format_version() == version);
  CHECK(CheckpointReader(local_files(), folder).verify({}).empty());
  REQUIRE(envelope.ParseFromString(encode_manifest(read_manifest(local_files(), folder))));
  CHECK(envelope.format_version() == checkpoint_format_version);
}

TEST_CASE("every flipped bit of a new manifest is noticed, also in the unhashed version", "[checkpoint]") {
  proto::Manifest manifest;
  manifest.mutable_progress()->set_step(7);
  const std::string intact = encode_manifest(manifest);
  for (size_t bit = 0; bit < 8 * intact.size(); ++bit) {
    CAPTURE(bit);
    std::string damaged = intact;
    damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ (1 << (bit % 8)));
    CHECK_THROWS_AS(decode_manifest(damaged, "m"), InputError);
  }
}

TEST_CASE("a manifest from a later release asks for an upgrade", "[checkpoint]") {
  proto::ManifestEnvelope envelope;
  envelope.set_format_version(checkpoint_format_version + 1);
  CHECK_THAT(refusal_of([&] { decode_manifest(envelope.SerializeAsString(), "m"); }),
             ContainsSubstring("upgrade zrun"));
}

}  // namespace
}  // namespace zrun::test
