#include "runtime/session/checkpoints/folder_save.h"

#include "checkpoint/listed_file.h"
#include "comm/every_rank.h"
#include "core/file_names.h"

namespace zrun {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view receipt_prefix = ".receipt-";

// The SHA-256 of a rank's record of its files, and that record.
std::string seal_receipt(const proto::Manifest& record) {
  const std::string bytes = record.SerializeAsString();
  return sha256(bytes) + bytes;
}

proto::Manifest open_receipt(std::string_view receipt, const Path& path) {
  const std::string_view bytes = receipt.substr(std::min<size_t>(receipt.size(), 32));
  proto::Manifest record;
  if (!receipt.starts_with(sha256(bytes)) ||
      !record.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    throw SystemError("{} was damaged as it was written; check the disk", path.string());
  }
  return record;
}

}  // namespace

FolderSave::FolderSave(JobControl& job, FileSystem& files, OutputFolder& folder, SaveOrder order)
    : job_(job),
      files_(files),
      folder_(folder),
      order_(std::move(order)),
      staging_(begin_staging()),
      writer_(files, staging_, order_.request.whole_hashes) {
  // A promise that is dropped by a failure releases its waiter too.
  std::promise<void> release;
  released_ = release.get_future();
  writing_ = std::async(std::launch::async, &FolderSave::write, this, std::move(release));
  publishing_ =
      std::async(std::launch::async, [this, all_written = all_written_.emplace().get_future()]() mutable {
        if (job_.rank() == 0 && await_receipts(all_written)) publish();
      });
}

Path FolderSave::begin_staging() {
  try {
    return folder_.staging(text_from_first_rank(job_, [&] {
      std::string name = folder_.begin_staging(order_.step);
      FolderWriter(files_, folder_.staging(name)).create_model_files(*order_.model);
      return name;
    }));
  } catch (const SharedError&) {
    discard_staging();
    throw;
  }
}

FolderSave::~FolderSave() {
  abandoned_ = true;
  settle(false);
}

void FolderSave::settle(bool all_written) {
  if (auto verdict = std::exchange(all_written_, std::nullopt)) verdict->set_value(all_written);
}

Path FolderSave::receipt(int rank) const { return staging_ / fmt::format("{}{}", receipt_prefix, rank); }

void FolderSave::write(std::promise<void> release) {
  std::optional<TracedScope> traced(
      std::in_place, order_.trace,
      Trace::Label{Lane::saving, order_.manifest ? "write checkpoint" : "write model", order_.step});
  RankState state = order_.copy != nullptr ? order_.copy->take(order_.state) : order_.state;
  if (order_.copy != nullptr) release.set_value();
  state.copy = [this, copy = state.copy](size_t slice, StateField field, Range part,
                                         std::span<std::byte> bytes) {
    if (abandoned_) throw SystemError("the save was abandoned");
    copy(slice, field, part, bytes);
  };
  writer_.write_weights(*order_.model, state);
  if (order_.manifest && !order_.manifest->weights_only()) writer_.write_shard(*order_.model, state);
  if (order_.copy == nullptr) release.set_value();
  if (job_.rank() == 0) {
    for (const auto& [name, text] : order_.request.small_files) writer_.write_whole_file(name, text);
  }
  writer_.sync();
  traced.reset();

  // Renamed, so that it is whole when it is seen.
  const Path draft = staging_ / fmt::format(".draft-{}", job_.rank());
  files_.open(draft, OpenMode::create)->write_at(0, bytes_of(seal_receipt(writer_.record())));
  files_.rename(draft, receipt(job_.rank()));
}

// A network file system may be slow to list the receipts, so the ranks' own reports count too.
bool FolderSave::await_receipts(std::future<bool>& all_written) const {
  const auto is_receipt = [](const std::string& name) { return name.starts_with(receipt_prefix); };
  while (std::ranges::count_if(files_.list(staging_), is_receipt) < job_.ranks()) {
    const std::chrono::duration<double> pause(std::clamp(since_start_.seconds() / 50, 0.001, 1.0));
    if (all_written.wait_for(pause) == std::future_status::ready) return all_written.get();
  }
  return true;
}

// A receipt shows that its rank wrote into this very folder. But a host can still undo another's writes to a
// file that they share, by replacing it or its pages whole. Any such loss reaches an end of an extent.
proto::Manifest FolderSave::verify_parts() const {
  const auto require = [&](const proto::FileRecord& file, const ListedFile::Problem& problem) {
    if (!problem) return;
    throw SystemError("{} {}, although all ranks have written it; check the file system of output_dir",
                      (staging_ / file.name()).string(), *problem);
  };
  proto::Manifest whole;
  for (int rank = 0; rank < job_.ranks(); ++rank) {
    merge_file_records(whole, open_receipt(read_file(files_, receipt(rank), gibi), receipt(rank)));
    files_.remove_all(receipt(rank));
  }
  for (proto::FileRecord& file : *whole.mutable_files()) {
    if (!is_covered(file)) require(file, "has bytes that are in no rank's receipt");
    const ListedFile found(files_, staging_, file);
    require(file, found.problem());
    for (proto::Extent& extent : *file.mutable_extents()) {
      if (job_.ranks() > 1) require(file, found.check_edges(extent));
      extent.clear_edges();
    }
  }
  return whole;
}

void FolderSave::publish() {
  const TracedScope traced(order_.trace, {Lane::saving, "publish step", order_.step});
  proto::Manifest whole = verify_parts();
  for (const proto::FileRecord& file : whole.files()) report_.bytes += file.size();
  if (order_.manifest) {
    order_.manifest->mutable_files()->Swap(whole.mutable_files());
    if (order_.request.is_rolling) write_file(files_, staging_ / rolling_mark_name, "");
    write_file(files_, staging_ / manifest_name, encode_manifest(*order_.manifest));
    if (order_.request.make_way) order_.request.make_way();
    folder_.publish_checkpoint(staging_, order_.step);
  } else {
    report_.set_aside_in =
        folder_.publish_model(staging_, {order_.run_id, order_.step}, order_.earlier_model);
  }
  report_.disk_seconds = since_start_.seconds();
}

bool FolderSave::has_ended_everywhere(std::future<void>& work, bool wait) {
  if (wait) work.wait();
  const bool has_ended = work.wait_for(0s) == std::future_status::ready;
  if (std::ranges::count(job_.exchange(has_ended ? "" : "busy"), "busy") > 0) return false;
  try {
    on_every_rank(job_, [&] { work.get(); });
  } catch (const SharedError&) {
    settle(false);
    if (publishing_.valid()) publishing_.wait();
    // An open file would keep its space.
    on_every_rank(job_, [&] { writer_.close(); });
    discard_staging();
    throw;
  }
  return true;
}

bool FolderSave::advance(bool wait) {
  if (writing_.valid() && !has_ended_everywhere(writing_, wait)) return false;
  settle(true);
  return has_ended_everywhere(publishing_, wait);
}

void FolderSave::discard_staging() {
  on_first_rank(job_, [&] {
    try {
      folder_.discard_staging();
    } catch (const Error&) {
      return;  // The first failure says more, and the next save tries again.
    }
  });
}

}  // namespace zrun
