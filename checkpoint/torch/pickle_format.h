#pragma once

#include <cstdint>

namespace zrun {

// Every opcode of pickle's protocols 0 to 5. Those that end in `_line` take a line of text; a digit is the
// width in bytes of the number or length that follows.
// clang-format off
enum class Opcode : std::uint8_t {
  protocol = 0x80, frame = 0x95, stop = '.',
  mark = '(', pop = '0', pop_mark = '1', duplicate = '2',
  put_line = 'p', put1 = 'q', put4 = 'r', memoize = 0x94, get_line = 'g', get1 = 'h', get4 = 'j',
  none = 'N', new_true = 0x88, new_false = 0x89,
  int_line = 'I', long_line = 'L', uint1 = 'K', uint2 = 'M', int4 = 'J', long1 = 0x8a, long4 = 0x8b,
  float_line = 'F', float8 = 'G',
  string_line = 'S', string1 = 'U', string4 = 'T', text_line = 'V', text1 = 0x8c, text4 = 'X', text8 = 0x8d,
  bytes1 = 'C', bytes4 = 'B', bytes8 = 0x8e, byte_array8 = 0x96, next_buffer = 0x97, readonly_buffer = 0x98,
  empty_tuple = ')', single = 0x85, pair = 0x86, triple = 0x87, tuple = 't',
  empty_list = ']', list = 'l', append = 'a', appends = 'e',
  empty_set = 0x8f, add_items = 0x90, frozen_set = 0x91,
  empty_dict = '}', dict = 'd', set_item = 's', set_items = 'u',
  global = 'c', stack_global = 0x93, extension1 = 0x82, extension2 = 0x83, extension4 = 0x84,
  reduce = 'R', new_object = 0x81, new_object_with_keywords = 0x92, instance = 'i', object = 'o', build = 'b',
  persistent_line = 'P', persistent = 'Q',
};
// clang-format on

}  // namespace zrun
