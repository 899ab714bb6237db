#include "runtime/train/reporting/tensorboard.h"

#include <fmt/chrono.h>
#include <unistd.h>

#include <boost/crc.hpp>

#include "core/host_name.h"
#include "proto/tensorboard.pb.h"

namespace zrun {
namespace {

using Clock = std::chrono::system_clock;

template <class Number>
std::string raw(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

// TFRecord follows each part with its CRC-32C, rotated and offset.
std::string with_checksum(const std::string& bytes) {
  boost::crc_optimal<32, 0x1edc6f41, 0xffffffff, 0xffffffff, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return bytes + raw<uint32_t>(std::rotr<uint32_t>(crc.checksum(), 15) + 0xa282ead8U);
}

std::string record_of(proto::TensorBoardEvent event) {
  event.set_wall_time(std::chrono::duration<double>(Clock::now().time_since_epoch()).count());
  const std::string bytes = event.SerializeAsString();
  return with_checksum(raw<uint64_t>(bytes.size())) + with_checksum(bytes);
}

Path new_path(const Path& output_dir) {
  const std::time_t now = Clock::to_time_t(Clock::now());
  std::tm local{};
  ::localtime_r(&now, &local);
  return output_dir / "runs" / fmt::format("{:%b%d_%H-%M-%S}_{}", local, host_name()) /
         fmt::format("events.out.tfevents.{}.{}.{}.0", now, host_name(), ::getpid());
}

}  // namespace

TensorBoardLog::TensorBoardLog(FileSystem& files, const Path& output_dir, Notify notify)
    : files_(files), path_(new_path(output_dir)), notify_(std::move(notify)) {}

void TensorBoardLog::add(const Json& entry) {
  proto::TensorBoardEvent event;
  event.set_step(entry.at("step").get<int64_t>());
  for (const auto& [key, figure] : entry.items()) {
    if (key == "step") continue;
    proto::TensorBoardSummary::Value& value = *event.mutable_summary()->add_value();
    value.set_tag(key.starts_with("eval_") ? "eval/" + key.substr(5) : "train/" + key);
    value.set_simple_value(figure.get<float>());
  }
  append(record_of(event));
}

// After a failure, the next record takes the place of the torn one.
void TensorBoardLog::append(const std::string& event) {
  try {
    if (!file_) {
      files_.make_folders(path_.parent_path());
      file_ = files_.open(path_, OpenMode::create);
    }
    proto::TensorBoardEvent version;
    version.set_file_version("brain.Event:2");
    const std::string bytes = size_ == 0 ? record_of(version) + event : event;
    file_->write_at(size_, bytes_of(bytes));
    size_ += std::ssize(bytes);
  } catch (const Error& error) {
    if (!std::exchange(has_warned_, true)) {
      notify_(warning("TensorBoard's log will have gaps: {}", error.what()));
    }
  }
}

}  // namespace zrun
