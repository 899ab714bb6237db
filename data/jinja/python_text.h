#pragma once

#include "data/jinja/value.h"

// What Python's str does, on valid UTF-8.
namespace zrun::jinja {

enum class Ends { left, right, both };
enum class Casing { lower, upper, capitalized };

bool is_python_space(int32_t code_point);
bool is_python_printable(int32_t code_point);
std::string encode_utf8(int32_t code_point);

// `text` must not be empty.
std::string_view first_character(std::string_view text);
std::string_view last_character(std::string_view text);

size_t count_characters(Workspace& work, std::string_view text);

// The byte at which character `index` starts, or the size if there is none.
size_t character_offset(Workspace& work, std::string_view text, size_t index);

// A byte offset, or npos.
size_t find_text(Workspace& work, std::string_view text, std::string_view part, size_t from = 0);

std::string_view strip_spaces(std::string_view text, Ends ends);

// `characters` is a string, or none for white space.
std::string_view strip_text(Workspace& work, std::string_view text, const Value& characters, Ends ends);

// A negative limit is no limit.
Value replace_text(Workspace& work, std::string_view text, std::string_view old_part,
                   std::string_view new_part, int64_t limit);

std::vector<Value> split_lines(Workspace& work, std::string_view text);
Value change_case(Workspace& work, std::string_view text, Casing casing);

// As markupsafe does it. The result is marked safe.
Value escape_html(Workspace& work, const Value& text);

}  // namespace zrun::jinja
