#pragma once

#include <functional>
#include <span>

#include "checkpoint/manifest.h"
#include "checkpoint/model_files.h"
#include "core/hash.h"

namespace zrun {

struct TensorSlice {
  int tensor = 0;
  Range elements;
  bool is_frozen = false;  // It has only weights.
};

// The part of the training state that one rank saves, in host or device memory.
struct RankState {
  int rank = 0;
  DType state_type = DType::f32;
  bool has_master = false;
  std::vector<TensorSlice> slices;
  // Copies out the elements `part` of slices[slice], counted from the slice's start.
  std::function<void(size_t slice, StateField field, Range part, std::span<std::byte> bytes)> copy;
  DType weight_type = DType::f32;

  std::vector<StateField> shard_fields() const;
  DType type_of(StateField field) const {
    return field == proto::TensorPart::WEIGHTS ? weight_type : state_type;
  }
};

std::string shard_name(DType state_type, int rank);

// Whether to also compute each shard's whole-file SHA-256, which an upload needs. It doubles the hashing.
enum class WholeHashes { no, yes };

// Writes one rank's part of a model or checkpoint folder. Nothing is durable until sync() has returned.
class FolderWriter {
 public:
  FolderWriter(FileSystem& files, Path folder, WholeHashes whole_hashes = WholeHashes::no)
      : files_(files), folder_(std::move(folder)), whole_hashes_(whole_hashes) {}

  void write_whole_file(std::string_view name, std::string_view contents);

  // One rank creates the model's files, empty; after that every rank writes its own byte ranges into them,
  // and rank 0 the headers too.
  void create_model_files(const ModelFiles& model);
  void write_weights(const ModelFiles& model, const RankState& state);

  void write_shard(const ModelFiles& model, const RankState& state);

  void sync();
  void close() { unsynced_.clear(); }

  // The extents written so far, with their hashes.
  const proto::Manifest& record() const { return record_; }

 private:
  struct Target {
    File* file;
    proto::FileRecord* record;
    bool is_shared;           // Other ranks write into it too.
    Sha256* whole = nullptr;  // The whole-file hash, if the file is written sequentially.
  };

  void write_headers(const ModelFiles& model);
  Target open(std::string_view name, OpenMode mode, int64_t size);
  static proto::Extent& write_extent(const Target& target, int64_t offset, std::span<const std::byte> bytes);
  void write_slice(const Target& target, int64_t offset, const RankState& state, size_t slice,
                   StateField field, DType type);

  FileSystem& files_;
  Path folder_;
  WholeHashes whole_hashes_;
  std::vector<std::unique_ptr<File>> unsynced_;
  proto::Manifest record_;
  std::vector<std::byte> buffer_;
};

// A host-memory copy of a rank's state, so that training can continue while the copy is written to disk.
class StateCopy {
 public:
  // Allocates and touches all its memory, so that a shortage shows up at start-up and not at the first save.
  explicit StateCopy(const RankState& shape);

  // Returns a view of the copy, which is valid until the next call.
  RankState take(const RankState& live);

 private:
  std::map<std::pair<size_t, StateField>, std::vector<std::byte>> parts_;  // By slice and field.
};

}  // namespace zrun
