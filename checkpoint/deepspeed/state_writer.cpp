#include <deque>

#include "checkpoint/deepspeed/deepspeed.h"
#include "checkpoint/deepspeed/export.h"
#include "checkpoint/deepspeed/partition.h"
#include "checkpoint/deepspeed/step_folder.h"
#include "checkpoint/torch/torch_writer.h"

namespace zrun::deepspeed {
namespace {

// In stage 3 every rank has a piece of every tensor, and a source reads and hashes whole extents. So the
// files of many ranks are written side by side, and each extent serves them all.
constexpr int64_t files_at_once = 64;

int64_t model_file_elements(const ExportLayout& layout, const ExportOptions& options) {
  int64_t elements = 0;
  for (const TensorInfo& tensor : options.stage == 3 ? layout.frozen : layout.tensors) {
    elements += round_up(tensor.elements(), options.stage == 3 ? options.ranks : 1);
  }
  return elements;
}

// The bytes of all tensors in all files.
int64_t payload_bytes(const ExportLayout& layout, const ExportOptions& options, DType module) {
  int64_t bytes = model_file_elements(layout, options) * element_bytes(module);
  for (const FlatGroup& group : layout.flat_groups) {
    bytes += group.share * options.ranks * std::ssize(shard_fields) * element_bytes(DType::f32);
  }
  return bytes;
}

class StateWriter {
 public:
  StateWriter(SavedState& state, FileSystem& files, Path folder, const ExportOptions& options)
      : state_(state),
        files_(files),
        folder_(std::move(folder)),
        options_(options),
        layout_(lay_out_export(state, options)),
        pickles_(state, layout_, options),
        module_type_(module_type(state.manifest())),
        total_bytes_(payload_bytes(layout_, options, module_type_)) {}

  void write() {
    files_.make_folders(folder_);
    if (options_.stage < 3) write_whole_model();
    for_each_chunk({0, options_.ranks}, files_at_once, [&](Range ranks) {
      if (options_.stage == 3) write_model_pieces(ranks);
      write_shards(ranks);
    });
    files_.sync_folder(folder_);
    options_.progress(total_bytes_, total_bytes_);
  }

 private:
  struct Output {
    int rank;
    TorchWriter file;
    pickled::Items tensors;
    DType type = DType::f32;

    void begin_tensor(DType new_type, const Shape& shape) {
      type = new_type;
      tensors.push_back(file.begin_tensor(type, shape));
    }
  };

  template <class Name>
  std::deque<Output> create(Range ranks, const Name& name_of) {
    std::deque<Output> outputs;
    for (auto rank = static_cast<int>(ranks.begin); rank < ranks.end; ++rank) {
      const Path path = folder_ / name_of(rank);
      outputs.push_back({rank, {files_.open(path, OpenMode::create), path.stem().string()}});
    }
    return outputs;
  }

  void append(Output& output, std::span<const float> values) {
    output.file.append(values);
    options_.progress(done_bytes_ += std::ssize(values) * element_bytes(output.type), total_bytes_);
  }

  void copy(Output& output, const TensorInfo& tensor, StateField field, Range elements) {
    for_each_chunk(elements, extent_elements, [&](Range chunk) {
      const std::span values = std::span(buffer_).first(chunk.size());
      state_.read(tensor.name, field, chunk.begin, values);
      append(output, values);
    });
  }

  void pad(Output& output, int64_t elements) {
    if (elements > 0) append(output, std::vector<float>(elements));
  }

  void copy_pieces(std::deque<Output>& outputs, const TensorInfo& tensor, StateField field) {
    const int64_t piece = piece_of_tensor(tensor.elements(), options_.ranks);
    for (Output& output : outputs) {
      const Range held = held_by(output.rank, piece, tensor.elements());
      copy(output, tensor, field, held);
      pad(output, piece - held.size());
    }
  }

  // As DeepSpeed does, this pads the moments but not the weights.
  void copy_part(Output& output, const FlatGroup& group, StateField field) {
    const Range held = held_by(output.rank, group.share, group.elements);
    const int64_t elements = field == proto::TensorPart::MASTER ? held.size() : group.share;
    output.begin_tensor(DType::f32, {elements});
    int64_t start = 0;
    for (const TensorInfo& tensor : group.tensors) {
      copy(output, tensor, field, held.shifted(-start).overlap({0, tensor.elements()}));
      start += tensor.elements();
    }
    pad(output, elements - held.size());
  }

  void write_shards(Range ranks) {
    auto outputs = create(ranks, [&](int rank) { return shard_name(module_type_ == DType::bf16, rank); });
    for (const FlatGroup& group : layout_.flat_groups) {
      for (const StateField field : shard_fields) {
        if (options_.stage == 3) {
          for (Output& output : outputs) output.begin_tensor(DType::f32, {group.share});
          for (const TensorInfo& tensor : group.tensors) copy_pieces(outputs, tensor, field);
        } else {
          for (Output& output : outputs) copy_part(output, group, field);
        }
      }
    }
    for (Output& output : outputs) output.file.finish(pickles_.shard(output.tensors));
  }

  void write_whole_model() {
    auto outputs = create({0, 1}, [&](int rank) { return model_file_name(options_.stage, rank); });
    Output& output = outputs.front();
    pickled::Members module;
    for (const TensorInfo& tensor : layout_.tensors) {
      output.begin_tensor(module_type_, tensor.shape);
      copy(output, tensor, proto::TensorPart::MASTER, {0, tensor.elements()});
      module.emplace_back(tensor.name, output.tensors.back());
    }
    const std::map<std::string, Pickled> by_name(module.begin(), module.end());
    pickled::Members frozen;
    for (const TensorInfo& tensor : layout_.frozen) frozen.emplace_back(tensor.name, by_name.at(tensor.name));
    output.file.finish(pickles_.model_file(module, frozen));
  }

  // The module of stage 3 has only empty tensors.
  void write_model_pieces(Range ranks) {
    auto outputs = create(ranks, [&](int rank) { return model_file_name(options_.stage, rank); });
    for (const TensorInfo& tensor : layout_.frozen) {
      for (Output& output : outputs) {
        output.begin_tensor(module_type_, {piece_of_tensor(tensor.elements(), options_.ranks)});
      }
      copy_pieces(outputs, tensor, proto::TensorPart::MASTER);
    }
    for (Output& output : outputs) {
      pickled::Members frozen;
      for (const TensorInfo& tensor : layout_.frozen) {
        frozen.emplace_back(tensor.name, output.tensors[frozen.size()]);
      }
      const Pickled empty = output.file.begin_tensor(module_type_, {0});
      pickled::Members module;
      for (const TensorInfo& tensor : layout_.tensors) module.emplace_back(tensor.name, empty);
      output.file.finish(pickles_.model_file(module, frozen));
    }
  }

  SavedState& state_;
  FileSystem& files_;
  Path folder_;
  const ExportOptions& options_;
  ExportLayout layout_;
  ExportPickles pickles_;
  DType module_type_;
  int64_t total_bytes_;
  int64_t done_bytes_ = 0;
  std::vector<float> buffer_ = std::vector<float>(extent_elements);
};

}  // namespace

int64_t exported_bytes(const SavedState& state, const ExportOptions& options) {
  // Each of these is generous. A storage has its zip headers and its part of the pickle.
  constexpr int64_t file_bytes = 4 * kibi;
  constexpr int64_t storage_bytes = 640;
  const ExportLayout layout = lay_out_export(state, options);
  const int64_t shard_bytes =
      file_bytes + (std::ssize(layout.flat_groups) * std::ssize(shard_fields) * storage_bytes);
  int64_t model_bytes = file_bytes;
  for (const auto* tensors : {&layout.tensors, &layout.frozen}) {
    for (const TensorInfo& tensor : *tensors) model_bytes += storage_bytes + (2 * std::ssize(tensor.name));
  }
  return payload_bytes(layout, options, module_type(state.manifest())) + (shard_bytes * options.ranks) +
         (model_bytes * (options.stage == 3 ? options.ranks : 1));
}

void write(SavedState& state, FileSystem& files, const Path& folder, const ExportOptions& options) {
  const std::string tag = fmt::format("{}{}", step_prefix, state.manifest().progress().step());
  StateWriter(state, files, folder / tag, options).write();
  write_file(files, folder / latest_name, tag);
  files.sync_folder(folder);
}

}  // namespace zrun::deepspeed
