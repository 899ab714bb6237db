#include "checkpoint/torch/pickle_writer.h"

#include "checkpoint/torch/pickle_format.h"

namespace zrun::pickled {
namespace {

std::string code(Opcode opcode) { return {static_cast<char>(opcode)}; }

std::string little_endian(uint64_t value, size_t width) {
  return {reinterpret_cast<const char*>(&value), width};
}

std::string marked(const Items& items) {
  std::string opcodes = code(Opcode::mark);
  for (const Pickled& item : items) opcodes += item.opcodes;
  return opcodes;
}

}  // namespace

Pickled none() { return {code(Opcode::none)}; }

Pickled boolean(bool value) { return {code(value ? Opcode::new_true : Opcode::new_false)}; }

Pickled integer(int64_t value) {
  if (std::in_range<int32_t>(value)) return {code(Opcode::int4) + little_endian(value, 4)};
  return {code(Opcode::long1) + little_endian(8, 1) + little_endian(value, 8)};
}

Pickled real(double value) {
  return {code(Opcode::float8) + little_endian(__builtin_bswap64(std::bit_cast<uint64_t>(value)), 8)};
}

Pickled text(std::string_view utf8) {
  return {code(Opcode::text4) + little_endian(utf8.size(), 4) + std::string(utf8)};
}

Pickled tuple(const Items& items) { return {marked(items) + code(Opcode::tuple)}; }

Pickled integer_tuple(const std::vector<int64_t>& values) {
  Items items(values.size());
  std::ranges::transform(values, items.begin(), integer);
  return tuple(items);
}

Pickled list(const Items& items) {
  return {code(Opcode::empty_list) + marked(items) + code(Opcode::appends)};
}

Pickled mapping(const Entries& entries) {
  std::string opcodes = code(Opcode::empty_dict) + code(Opcode::mark);
  for (const auto& [key, value] : entries) opcodes += key.opcodes + value.opcodes;
  return {opcodes + code(Opcode::set_items)};
}

Pickled dict(const Members& members) {
  Entries entries;
  entries.reserve(members.size());
  for (const auto& [name, value] : members) entries.emplace_back(text(name), value);
  return mapping(entries);
}

Pickled global(std::string_view module, std::string_view name) {
  return {code(Opcode::global) + std::string(module) + '\n' + std::string(name) + '\n'};
}

Pickled call(const Pickled& callee, const Items& arguments) {
  return {callee.opcodes + tuple(arguments).opcodes + code(Opcode::reduce)};
}

Pickled instance(const Pickled& type, const Members& attributes) {
  return {type.opcodes + code(Opcode::empty_tuple) + code(Opcode::new_object) + dict(attributes).opcodes +
          code(Opcode::build)};
}

Pickled persistent(const Pickled& id) { return {id.opcodes + code(Opcode::persistent)}; }

std::string dump(const Pickled& root) {
  return code(Opcode::protocol) + little_endian(2, 1) + root.opcodes + code(Opcode::stop);
}

}  // namespace zrun::pickled
