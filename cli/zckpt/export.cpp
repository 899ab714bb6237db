#include "checkpoint/deepspeed/deepspeed.h"
#include "checkpoint/model_files.h"
#include "checkpoint/resizing.h"
#include "checkpoint/staged_folder.h"
#include "checkpoint/weight_digest.h"
#include "cli/zckpt/tools.h"

namespace zrun::tools {
namespace {

constexpr std::string_view state_name = "state.safetensors";

// Where a tensor of the export comes from.
struct Source {
  const TensorInfo* tensor;
  StateField field;
};

void add_named_templates(const Path& model, SmallFiles& small_files) {
  const Path folder = model / named_templates_folder_name;
  if (!local_files().exists(folder)) return;
  for (const std::string& name : local_files().list(folder)) {
    if (!name.ends_with(".jinja")) continue;
    small_files[fmt::format("{}/{}", named_templates_folder_name, name)] =
        read_file(local_files(), folder / name, max_model_config_bytes);
  }
}

class Exporter {
 public:
  Exporter(FileSystem& files, const ExportRequest& request, const StagedFolder& staged, SavedState& state,
           const Observer& observer)
      : files_(files),
        request_(request),
        staged_(staged),
        state_(state),
        contents_(state.manifest()),
        observer_(observer) {}

  void write_hf() {
    const DType type = request_.weight_type.value_or(contents_.weight_type);
    const StateField field = type == DType::f32 ? proto::TensorPart::MASTER : proto::TensorPart::WEIGHTS;
    std::vector<Source> sources;
    sources.reserve(contents_.tensors.size());
    for (const TensorInfo& tensor : contents_.tensors) sources.push_back({&tensor, field});
    const ModelFiles model(contents_.tensors, type);

    SmallFiles small_files = gather_small_files(type);
    if (std::ranges::none_of(std::views::keys(small_files), is_config_file)) {
      observer_.notify(
          warning("the checkpoint has no config.json, so from_pretrained cannot load the export; copy the "
                  "model's config.json into it, or export with --model DIR"));
    }
    if (const auto index = model.index_json()) small_files[std::string(weights_index_name)] = *index;
    write_model(model, sources, small_files);
  }

  void write_state() {
    state_.require_optimizer_state();
    std::vector<TensorInfo> tensors;
    std::vector<Source> sources;
    for (const TensorInfo& tensor : contents_.tensors) {
      tensors.push_back(tensor);
      sources.push_back({&tensor, proto::TensorPart::MASTER});
      for (const StateField field : {proto::TensorPart::EXP_AVG, proto::TensorPart::EXP_AVG_SQ}) {
        tensors.push_back({fmt::format("{}.{}", field_name(field), tensor.name), tensor.shape});
        sources.push_back({&tensor, field});
      }
    }
    ModelFiles layout(std::move(tensors), DType::f32, std::numeric_limits<int64_t>::max());
    layout.files.front().name = state_name;
    write_model(layout, sources, {});
  }

  void write_deepspeed() {
    state_.require_optimizer_state();
    if (is_adapter(contents_.tensors)) {
      throw InputError(
          "{} holds a LoRA adapter, but DeepSpeed's format needs the whole model; export it with --format hf",
          state_.folder().string());
    }
    const proto::RunFacts& run = state_.manifest().run();
    const deepspeed::ExportOptions options{
        .ranks = request_.ranks.value_or(run.ranks()),
        .stage = request_.stage.value_or(std::max(run.zero_stage(), 1)),
        .single_group = request_.single_group,
        .sub_group_size = request_.sub_group_size.value_or(deepspeed::ExportOptions().sub_group_size),
        .progress = [&](int64_t done, int64_t total) { observer_.progress("writing", done, total); }};
    const SmallFiles small_files = gather_small_files(contents_.weight_type);
    staged_.require_space(deepspeed::exported_bytes(state_, options) + bytes_in(small_files));
    deepspeed::write(state_, files_, staged_.path(), options);
    write_small_files(small_files);
  }

 private:
  static int64_t bytes_in(const SmallFiles& small_files) {
    constexpr int64_t block_bytes = 4 * kibi;
    int64_t bytes = 0;
    for (const auto& entry : small_files) bytes += round_up(std::ssize(entry.second), block_bytes);
    return bytes;
  }

  // Returns nothing if the file is missing. If it is `needed` and has changed since zrun saved it, this
  // throws.
  std::optional<std::string> read_small_file(std::string_view name, bool needed) {
    try {
      return state_.read_whole_file(name);
    } catch (const InputError&) {
      const auto is_it = [&](const proto::FileRecord& file) { return file.name() == name; };
      if (!needed || std::ranges::none_of(state_.manifest().files(), is_it)) return std::nullopt;
      throw InputError(
          "{} has changed since it was saved; copy it again, or use --model DIR to take config.json and the "
          "tokenizer from DIR",
          (state_.folder() / name).string());
    }
  }

  SmallFiles gather_small_files(DType type) {
    SmallFiles small_files;
    if (request_.model) {
      small_files = read_companions(*request_.model, type);
      // The run may have resized that model.
      for (const TensorInfo& tensor : contents_.tensors) {
        if (!has_token_rows(tensor.name) || tensor.shape.size() != 2) continue;
        set_vocabulary_size(small_files.at(std::string(config_name)), tensor.shape[0]);
      }
      add_named_templates(*request_.model, small_files);
      const std::string name = "tokenizer_config.json";
      if (const auto own = read_small_file(name, false);
          own && (!small_files.contains(name) || *own != small_files[name])) {
        observer_.notify(
            note("--model replaces the tokenizer, template and stop tokens that the checkpoint was trained "
                 "with"));
      }
    } else {
      if (const auto text = read_small_file(config_name, true)) {
        const std::string origin = (state_.folder() / config_name).string();
        small_files[std::string(config_name)] = config_with_type(parse_json(*text, origin), origin, type);
      }
      for (const std::string_view name : companion_names) {
        if (auto text = read_small_file(name, true)) small_files[std::string(name)] = std::move(*text);
      }
      for (const proto::FileRecord& file : state_.manifest().files()) {
        if (is_remote_code(file.name())) small_files[file.name()] = state_.read_whole_file(file.name());
      }
    }
    if (is_adapter(contents_.tensors)) {
      small_files.erase(std::string(config_name));
      for (const std::string_view name : {adapter_config_name, base_fingerprint_name}) {
        small_files[std::string(name)] = state_.read_whole_file(name);
      }
    }
    if (auto text = read_small_file(trainer_state_name, false)) {
      small_files[std::string(trainer_state_name)] = std::move(*text);
    }
    return small_files;
  }

  void write_small_files(const SmallFiles& small_files) {
    for (const auto& [name, text] : small_files) {
      const Path path = staged_.path() / name;
      const bool is_in_subfolder = Path(name).has_parent_path();
      if (is_in_subfolder) files_.make_folders(path.parent_path());
      write_file(files_, path, text);
      if (is_in_subfolder) files_.sync_folder(path.parent_path());
    }
  }

  void write_model(const ModelFiles& model, std::span<const Source> sources, const SmallFiles& small_files) {
    int64_t total_bytes = 0;
    for (const ModelFiles::WeightsFile& file : model.files) total_bytes += file.layout.file_bytes;
    staged_.require_space(total_bytes + bytes_in(small_files));
    write_small_files(small_files);

    int64_t done_bytes = 0;
    std::vector<float> values;
    std::vector<std::byte> bytes;
    const bool is_model = request_.format == ExportFormat::hf;
    size_t next = 0;
    for (const auto& [name, layout] : model.files) {
      const std::unique_ptr<File> file = files_.open(staged_.path() / name, OpenMode::create);
      file->write_at(0, bytes_of(layout.header));
      done_bytes += std::ssize(layout.header);
      for (const int64_t offset : layout.offsets) {
        const Source source = sources[next++];
        for_each_chunk({0, source.tensor->elements()}, extent_elements, [&](Range chunk) {
          values.resize(chunk.size());
          bytes.resize(chunk.size() * element_bytes(model.type));
          state_.read(source.tensor->name, source.field, chunk.begin, values);
          encode_floats(model.type, values, bytes);
          if (is_model && !all_finite(model.type, bytes)) {
            throw InputError(
                "{} has values that are not finite; export an earlier checkpoint, or use --format state to "
                "study this one",
                in_quotes(source.tensor->name));
          }
          file->write_at(offset + (chunk.begin * element_bytes(model.type)), bytes);
          observer_.progress("writing", done_bytes += std::ssize(bytes), total_bytes);
        });
      }
      file->sync();
    }
  }

  FileSystem& files_;
  const ExportRequest& request_;
  const StagedFolder& staged_;
  SavedState& state_;
  Contents contents_;
  const Observer& observer_;
};

}  // namespace

void export_checkpoint(FileSystem& files, const ExportRequest& request, const Observer& observer) {
  require_checkpoint(files, request.checkpoint);
  if (request.model && !files.exists(*request.model / config_name)) {
    throw InputError("--model {} has no config.json; name a Hugging Face model folder",
                     in_quotes(request.model->string()));
  }
  StagedFolder staged(files, request.target);
  const std::unique_ptr<SavedState> state = open_for_values(files, request.checkpoint, observer);
  if (state->manifest().tensors().empty()) {
    throw InputError("{} holds no tensors; name another checkpoint", request.checkpoint.string());
  }
  Exporter exporter(files, request, staged, *state, observer);
  switch (request.format) {
    case ExportFormat::hf: exporter.write_hf(); break;
    case ExportFormat::deepspeed: exporter.write_deepspeed(); break;
    case ExportFormat::state: exporter.write_state(); break;
  }
  staged.publish();
}

}  // namespace zrun::tools
