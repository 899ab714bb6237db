#include <cmath>

#include "checkpoint/deepspeed/deepspeed.h"
#include "checkpoint/deepspeed/state_index.h"
#include "checkpoint/deepspeed/step_folder.h"
#include "checkpoint/torch/zip.h"

namespace zrun::deepspeed {
namespace {

constexpr size_t max_open_files = 16;
constexpr int64_t max_companion_bytes = 256 * mebi;

proto::Manifest describe(const StateIndex& index, const Path& folder, bool bf16) {
  proto::Manifest manifest;
  proto::Progress& progress = *manifest.mutable_progress();
  progress.set_step(index.model.step);
  progress.set_updates(index.optimizer.updates);
  progress.set_next_learning_rate(index.optimizer.learning_rate);

  proto::RunFacts& run = *manifest.mutable_run();
  run.set_global_batch_size(index.model.global_batch_size);
  run.set_ranks(index.optimizer.ranks);
  run.set_zero_stage(index.optimizer.stage);
  run.set_deepspeed_version(index.model.version);
  const auto set = [&](const char* name, auto value) {
    proto::Setting& setting = *run.add_settings();
    setting.set_name(name);
    setting.set_value(fmt::format("{}", value));
  };
  set("adam_beta1", index.optimizer.beta1);
  set("adam_beta2", index.optimizer.beta2);
  set("adam_epsilon", index.optimizer.epsilon);
  set("bf16", bf16);
  set("weight_decay", index.optimizer.weight_decay);

  for (const Parameter& parameter : index.model.parameters) {
    proto::TensorRecord& tensor = *manifest.add_tensors();
    tensor.set_name(parameter.info.name);
    tensor.mutable_shape()->Assign(parameter.info.shape.begin(), parameter.info.shape.end());
    tensor.set_frozen(!parameter.group);
  }
  for (size_t file = 0; file < index.files.size(); ++file) {
    proto::FileRecord& record = *manifest.add_files();
    record.set_name(printable_line(index.files[file].lexically_relative(folder).string()));
    record.set_size(index.file_bytes[file]);
  }
  return manifest;
}

class StateReader final : public SavedState {
 public:
  StateReader(FileSystem& files, Path folder)
      : files_(files),
        folder_(std::move(folder)),
        step_(find_step_folder(files, folder_)),
        index_(index_state(files, step_)),
        manifest_(describe(index_, folder_, step_.bf16)) {
    require_model_file_of_same_step();
  }

  const Path& folder() const override { return folder_; }
  const proto::Manifest& manifest() const override { return manifest_; }

  void read(const std::string& tensor, StateField field, int64_t first_element,
            std::span<float> values) override {
    const auto found = index_.placements.find(tensor);
    if (found == index_.placements.end()) reject(step_.path, fmt::format("lacks {}", in_quotes(tensor)));
    const Placement& place = found->second;
    expect(first_element >= 0 && std::ssize(values) <= place.elements - first_element,
           "elements inside the tensor");
    const size_t moment = field == proto::TensorPart::EXP_AVG      ? 1
                          : field == proto::TensorPart::EXP_AVG_SQ ? 2
                                                                   : 0;
    if (moment > 0 && (place.frozen || index_.arrays[place.array + moment].shares.empty())) {
      std::ranges::fill(values, 0.0F);
      return;
    }
    const SpreadArray& array = index_.arrays[place.array + moment];
    for (int64_t done = 0; done < std::ssize(values);) {
      const auto [share, within] = std::div(place.start + first_element + done, place.share);
      const int64_t count = std::min({place.share - within, std::ssize(values) - done, extent_elements});
      load(array.first_file + share, array.shares[share], place.offset + within, values.subspan(done, count));
      done += count;
    }
    if (field == proto::TensorPart::WEIGHTS && step_.bf16) {
      for (float& value : values) value = widen(round_to_bf16(value));
    }
  }

  std::string read_whole_file(std::string_view name) override {
    for (const Path& folder : {step_.path, step_.parent}) {
      if (files_.exists(folder / name)) return read_file(files_, folder / name, max_companion_bytes);
    }
    throw InputError("{} has no {}, which DeepSpeed does not save; copy it there from the model",
                     printable_line(folder_.string()), name);
  }

  // Reading checks no CRC, so both scopes cover everything. With all files laid end to end, a share has
  // the entries that start in its part of the bytes.
  std::vector<Damage> verify(const Verification& how) override {
    const int64_t all_bytes = std::reduce(index_.file_bytes.begin(), index_.file_bytes.end());
    const int64_t share_bytes = ceil_div(all_bytes, how.shares);
    const Range own = Range{0, share_bytes}.shifted(how.share * share_bytes).overlap({0, all_bytes});
    std::vector<Damage> damages;
    int64_t start = 0;
    for (size_t file = 0; file < index_.files.size(); start += index_.file_bytes[file++]) {
      const Range part = own.shifted(-start).overlap({0, index_.file_bytes[file]});
      if (part.empty()) continue;
      const auto report = [&](int64_t bytes) {
        how.progress(start + part.begin - own.begin + std::min(bytes, part.size()), own.size());
      };
      if (std::optional<Damage> damage = check(file, part, report)) damages.push_back(std::move(*damage));
      report(part.size());
    }
    return damages;
  }

 private:
  void load(size_t file, StoredFloats stored, int64_t first_element, std::span<float> values) {
    if (!open_files_.contains(file)) {
      if (open_files_.size() == max_open_files) open_files_.clear();
      open_files_.emplace(file, files_.open(index_.files[file], OpenMode::read));
    }
    const File& source = *open_files_.at(file);
    const int64_t offset = stored.offset + (first_element * element_bytes(stored.type));
    if (stored.type == DType::f32) return source.read_at(offset, std::as_writable_bytes(values));
    std::vector<std::byte> bytes(values.size() * element_bytes(stored.type));
    source.read_at(offset, bytes);
    decode_floats(stored.type, bytes, values);
  }

  std::optional<Damage> check(size_t index, Range part, const std::function<void(int64_t)>& report) {
    const Path& path = index_.files[index];
    try {
      const auto file = files_.open(path, OpenMode::read);
      if (file->size() != index_.file_bytes[index]) reject(path, "has changed since it was opened");
      int64_t done_bytes = 0;
      for (const ZipEntry& entry : read_zip_directory(*file, path)) {
        if (entry.header_offset < part.begin || entry.header_offset >= part.end) continue;
        check_zip_entry(*file, path, entry, [&](int64_t bytes) { report(done_bytes += bytes); });
      }
    } catch (const InputError& error) {
      const std::string_view message = error.what();
      return Damage{.message = std::string(message.substr(0, message.rfind("; copy ")))};
    }
    return std::nullopt;
  }

  // The counts of steps may differ in a sound checkpoint, as after a resume without the optimizer's state.
  // Then the model file of stages 1 and 2 must at least hold the shards' weights.
  void require_model_file_of_same_step() {
    const ModelStates& model = index_.model;
    if (model.step - model.skipped_steps == index_.optimizer.updates) return;
    const size_t model_file = index_.optimizer.ranks;
    for (const Parameter& parameter : model.parameters) {
      if (!parameter.group || !parameter.stored || parameter.stored->type == DType::f16) continue;
      std::vector<float> own(std::min(parameter.info.elements(), kibi));
      std::vector<float> from_shards(own.size());
      load(model_file, *parameter.stored, 0, own);
      read(parameter.info.name, proto::TensorPart::WEIGHTS, 0, from_shards);
      const auto same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
      if (std::ranges::equal(own, from_shards, same)) continue;
      reject(index_.files[model_file],
             fmt::format("is at step {}, but the shards beside it are at step {} and have other weights",
                         model.step, index_.optimizer.updates));
    }
  }

  FileSystem& files_;
  Path folder_;
  StepFolder step_;
  StateIndex index_;
  proto::Manifest manifest_;
  std::map<size_t, std::unique_ptr<File>> open_files_;
};

}  // namespace

std::unique_ptr<SavedState> open(FileSystem& files, const Path& folder) {
  return std::make_unique<StateReader>(files, folder);
}

}  // namespace zrun::deepspeed
