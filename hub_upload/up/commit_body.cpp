#include "hub_upload/up/commit_body.h"

namespace zrun::hub {
namespace {

std::string line_of(std::string_view key, const Json& value) {
  const nlohmann::ordered_json line{{"key", key}, {"value", value}};
  return line.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string small_file_line(const SourceFile& file, const std::string& base64) {
  return line_of("file", {{"path", file.path_in_repo}, {"encoding", "base64"}, {"content", base64}});
}

class Lines {
 public:
  explicit Lines(Stop stop) : stop_(std::move(stop)) {}

  int64_t size() const { return size_; }

  void add(std::string text) {
    const int64_t bytes = std::ssize(text);
    lines_[std::exchange(size_, size_ + bytes)] = {.text = std::move(text)};
  }

  void add(const SourceFile& file) {
    const int64_t bytes = std::ssize(small_file_line(file, "")) + 4 * ceil_div(file.stamp.size, 3);
    lines_[std::exchange(size_, size_ + bytes)] = {.file = &file};
  }

  void read(int64_t offset, std::span<std::byte> wanted) {
    while (!wanted.empty()) {
      const auto& [start, line] = *std::prev(lines_.upper_bound(offset));
      const std::span rest =
          bytes_of(line.file == nullptr ? line.text : load(*line.file)).subspan(offset - start);
      const int64_t count = std::min(std::ssize(rest), std::ssize(wanted));
      std::ranges::copy(rest.first(count), wanted.begin());
      wanted = wanted.subspan(count);
      offset += count;
    }
  }

 private:
  struct Line {
    std::string text;
    const SourceFile* file = nullptr;
  };

  const std::string& load(const SourceFile& file) {
    if (loaded_.file != &file) {
      loaded_ = {small_file_line(file, to_base64(file.read_start(file.stamp.size, stop_))), &file};
    }
    return loaded_.text;
  }

  Stop stop_;
  std::map<int64_t, Line> lines_;  // By offset.
  int64_t size_ = 0;
  Line loaded_;
};

}  // namespace

std::vector<std::string> Changes::paths() const {
  std::vector<std::string> all = deletions;
  for (const Item* item : writes) all.push_back(item->source.path_in_repo);
  return all;
}

HttpBody commit_body(const Changes& changes, const std::string& message, const std::string& parent,
                     const Stop& stop) {
  const auto lines = std::make_shared<Lines>(stop);
  const std::string description(
      trim(std::string_view(message).substr(std::min(message.find('\n'), message.size()))));
  lines->add(line_of(
      "header", {{"summary", summary_of(message)}, {"description", description}, {"parentCommit", parent}}));
  // First, so that a file can take the place of a folder.
  for (const std::string& path : changes.deletions) lines->add(line_of("deletedFile", {{"path", path}}));
  for (const Item* item : changes.writes) {
    const SourceFile& file = item->source;
    if (item->kind == Item::Kind::small) {
      lines->add(file);
    } else {
      lines->add(line_of(
          "lfsFile",
          {{"path", file.path_in_repo}, {"algo", "sha256"}, {"oid", item->id}, {"size", file.stamp.size}}));
    }
  }
  return {lines->size(), [lines](int64_t offset, std::span<std::byte> bytes) { lines->read(offset, bytes); }};
}

std::string summary_of(std::string_view message) {
  return std::string(trim(message.substr(0, message.find('\n'))));
}

}  // namespace zrun::hub
