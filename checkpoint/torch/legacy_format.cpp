#include "checkpoint/torch/torch_format.h"

#include <map>

#include "checkpoint/torch/damage.h"

namespace zrun {
namespace {

// Only parsing a pickle shows where it ends, so this reads as much as one may take.
std::string read_up_to(const File& file, int64_t offset, int64_t limit_bytes) {
  return file.read_string(offset, std::clamp<int64_t>(file.size() - offset, 0, limit_bytes));
}

int64_t object_offset(const File& file, const Path& path) {
  constexpr int leading_pickles = 3;  // A magic number, a version, and facts about the machine.
  int64_t offset = 0;
  for (int index = 0; index < leading_pickles; ++index) {
    offset += Pickle(read_up_to(file, offset, kibi), path).size_bytes();
  }
  return offset;
}

}  // namespace

bool has_legacy_format(const File& file) {
  constexpr std::string_view magic_number = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  const std::string start = read_up_to(file, 0, 32);
  return start.starts_with('\x80') && start.find(magic_number) != std::string::npos;
}

std::string read_legacy_pickle(const File& file, const Path& path) {
  return read_up_to(file, object_offset(file, path), max_pickle_bytes);
}

std::vector<ZipEntry> find_legacy_storages(const File& file, const Path& path, const Pickle& object) {
  std::map<std::string_view, const StorageClass*> classes;
  for (const PickleValue& value : object.values()) {
    if (value.kind != PickleValue::Kind::persistent) continue;
    const PickleValue& id = *value.arguments;  // ("storage", class, key, device, elements, view)
    if (id.at(0).text != "storage") continue;
    if (!id.at(5).is_none()) reject(path, "has views of storages, which PyTorch has not written since 0.4");
    classes[id.at(2).text] = find_storage_class(id.at(1));
  }
  int64_t offset = object_offset(file, path) + object.size_bytes();
  const Pickle keys(read_up_to(file, offset, max_pickle_bytes), path);
  offset += keys.size_bytes();

  std::vector<ZipEntry> storages;
  for (const PickleValue* key : keys.root().items) {
    const StorageClass* type = classes[key->text];
    if (type == nullptr) reject(path, "has a storage of a type that zrun does not know");
    uint64_t elements = 0;
    const int64_t start = offset + int64_t{sizeof elements};
    if (start <= file.size()) file.read_at(offset, std::as_writable_bytes(std::span(&elements, 1)));
    if (start > file.size() || std::cmp_greater(elements, (file.size() - start) / type->element_bytes)) {
      reject(path, "is truncated");
    }
    offset = start + (static_cast<int64_t>(elements) * type->element_bytes);
    storages.push_back({.name = fmt::format("data/{}", key->text), .bytes = {start, offset}});
  }
  return storages;
}

}  // namespace zrun
