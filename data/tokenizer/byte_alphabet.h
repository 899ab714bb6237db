#pragma once

#include <array>
#include <cstddef>

namespace zrun {

// GPT-2's alphabet: a printable Latin-1 byte stands for itself, and the others are numbered from U+0100. A
// character that stands for no byte has -1.
constexpr auto bytes_by_character = [] {
  std::array<int, 324> bytes{};
  bytes.fill(-1);
  size_t next_spare = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte <= '~') || (byte > 0xa0 && byte != 0xad);
    bytes.at(printable ? byte : next_spare++) = byte;
  }
  return bytes;
}();

constexpr int byte_of_character(int character) {
  return character >= 0 && character < std::ssize(bytes_by_character) ? bytes_by_character[character] : -1;
}

}  // namespace zrun
