#include "checkpoint/deepspeed/state_index.h"

#include "checkpoint/deepspeed/partition.h"

namespace zrun::deepspeed {
namespace {

constexpr int64_t max_shares = 8 * mebi;  // The limit for all arrays together, at 16 bytes each.

class Indexer {
 public:
  Indexer(FileSystem& files, const StepFolder& folder) : files_(files), folder_(folder) {}

  StateIndex run() && {
    index_.optimizer = read(shard_name(folder_.bf16, 0), read_optimizer_states).facts;
    list_files();
    index_.model = read_model_file(0);
    place_trained();
    place_frozen();
    for (int rank = 0; rank < ranks(); ++rank) add_shard(rank);
    add_frozen(index_.model);
    for (int rank = 1; stage() == 3 && rank < ranks(); ++rank) add_frozen(read_further_model_file(rank));
    return std::move(index_);
  }

 private:
  int stage() const { return index_.optimizer.stage; }
  int ranks() const { return index_.optimizer.ranks; }

  std::unique_ptr<File> open(const Path& path) const {
    if (files_.exists(path)) return files_.open(path, OpenMode::read);
    throw InputError("{} is missing; copy the files from every host of the run, or use another checkpoint",
                     printable_line(path.string()));
  }

  template <class Parse>
  auto read(const std::string& name, const Parse& parse) const -> std::invoke_result_t<Parse, TorchReader&> {
    const Path path = folder_.path / name;
    const auto file = open(path);
    const TorchReader reader(*file, path);
    const std::optional<int> saved_rank = rank_in(reader.archive_name());
    if (saved_rank && rank_in(name) && saved_rank != rank_in(name)) {
      reject(path, fmt::format("is the file of rank {} under another name", *saved_rank));
    }
    return parse(reader);
  }

  [[noreturn]] void reject_mixture(const std::string& name, const std::string& first_name,
                                   std::string_view difference) const {
    throw InputError(
        "{} and {} are not from the same checkpoint: {}; copy the whole folder again, or use another",
        printable_line((folder_.path / name).string()), first_name, difference);
  }

  void list_files() {
    if (folder_.last_rank >= ranks()) {
      reject_mixture(shard_name(folder_.bf16, folder_.last_rank), shard_name(folder_.bf16, 0),
                     fmt::format("the second is from a run with {}", format_count(ranks(), "rank")));
    }
    const auto add = [&](const std::string& name) {
      index_.files.push_back(folder_.path / name);
      index_.file_bytes.push_back(open(index_.files.back())->size());
    };
    for (int rank = 0; rank < ranks(); ++rank) add(shard_name(folder_.bf16, rank));
    for (int rank = 0; rank < (stage() == 3 ? ranks() : 1); ++rank) add(model_file_name(stage(), rank));
  }

  ModelStates read_model_file(int rank) const {
    return read(model_file_name(stage(), rank),
                [&](const TorchReader& file) { return read_model_states(file, stage(), ranks()); });
  }

  ModelStates read_further_model_file(int rank) const {
    ModelStates model = read_model_file(rank);
    const ModelStates& first = index_.model;
    if (model.step != first.step) {
      reject_mixture(model_file_name(3, rank), model_file_name(3, 0),
                     fmt::format("they are at steps {} and {}", model.step, first.step));
    }
    if (model.parameters != first.parameters || model.groups != first.groups) {
      reject_mixture(model_file_name(3, rank), model_file_name(3, 0), "they list different tensors");
    }
    return model;
  }

  size_t add_arrays(size_t count, size_t first_file) {
    index_.arrays.resize(index_.arrays.size() + count, {.first_file = first_file});
    if (std::ssize(index_.arrays) * ranks() > max_shares) {
      throw InputError("{} is cut into more than {} pieces; save it again with a larger sub_group_size",
                       printable_line(folder_.path.string()), format_count(max_shares));
    }
    return index_.arrays.size() - count;
  }

  void place_trained() {
    for (const std::vector<size_t>& group : index_.model.groups) {
      const size_t array = add_arrays(shard_fields.size(), 0);
      int64_t total = 0;
      for (const size_t member : group) total += index_.model.parameters[member].info.elements();
      int64_t before = 0;
      for (const size_t member : group) {
        const TensorInfo& tensor = index_.model.parameters[member].info;
        Placement& place = index_.placements[tensor.name] = {.array = array, .elements = tensor.elements()};
        if (stage() == 3) {
          place.share = piece_of_tensor(place.elements, ranks());
          place.offset = std::exchange(before, before + place.share);
        } else {
          place.share = part_of_group(total, ranks());
          place.start = std::exchange(before, before + place.elements);
        }
      }
      group_sizes_.push_back({total, stage() == 3 ? before : part_of_group(total, ranks())});
    }
  }

  void place_frozen() {
    for (const Parameter& parameter : index_.model.parameters) {
      if (parameter.group) continue;
      const int64_t elements = parameter.info.elements();
      index_.placements[parameter.info.name] = {
          .array = add_arrays(1, ranks()),
          .frozen = true,
          .elements = elements,
          .share = piece_of_tensor(elements, stage() == 3 ? ranks() : 1)};
    }
  }

  void add_frozen(const ModelStates& model) {
    for (const Parameter& parameter : model.parameters) {
      if (parameter.group || !parameter.stored) continue;
      index_.arrays[index_.placements.at(parameter.info.name).array].shares.push_back(*parameter.stored);
    }
  }

  void add_shard(int rank) {
    const std::string name = shard_name(folder_.bf16, rank);
    const OptimizerStates shard = read(name, read_optimizer_states);
    if (shard.facts != index_.optimizer) {
      reject_mixture(
          name, shard_name(folder_.bf16, 0),
          shard.facts.updates == index_.optimizer.updates
              ? "they differ in ranks, stage or Adam's settings"
              : fmt::format("they are at steps {} and {}", shard.facts.updates, index_.optimizer.updates));
    }
    const auto require_fit = [&](bool fits) {
      if (!fits) reject_mixture(name, model_file_name(stage(), 0), "the shard's sizes do not fit the model");
    };
    require_fit(shard.groups.size() == group_sizes_.size());
    for (size_t group = 0; group < group_sizes_.size(); ++group) {
      const auto [total, share] = group_sizes_[group];
      const std::vector<FlatTensor>& fields = shard.groups[group];
      if (fields.size() < shard_fields.size() && shard.facts.updates > 0 && total > 0) {
        reject(folder_.path / name, fmt::format("lacks Adam's moments for group {}", group));
      }
      for (size_t field = 0; field < fields.size() && (field == 0 || shard.facts.updates > 0); ++field) {
        // Stages 1 and 2 may cut the padding off.
        require_fit(fields[field].elements == share ||
                    (stage() < 3 && fields[field].elements == held_by(rank, share, total).size()));
        index_.arrays[(group * shard_fields.size()) + field].shares.push_back(fields[field].values);
      }
    }
  }

  struct GroupSize {
    int64_t total;
    int64_t share;
  };

  FileSystem& files_;
  const StepFolder& folder_;
  StateIndex index_;
  std::vector<GroupSize> group_sizes_;
};

}  // namespace

StateIndex index_state(FileSystem& files, const StepFolder& folder) { return Indexer(files, folder).run(); }

}  // namespace zrun::deepspeed
