#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/numbers.h"

// A render follows chosen strings through every copy that the template makes of them. So the caller learns
// where each message went, and what the template left out, without guessing from the text.
namespace zrun::jinja {

// A stretch of text, and the part of a traced string that it was made from. They differ in size if the text
// is escaped.
struct Piece {
  Range bytes;
  std::string_view source;
};

struct Rendering {
  std::string text;
  std::vector<Piece> pieces;  // In the order of the text.
  std::vector<Piece> marked;  // What {% generation %} blocks wrote. These have no source.
};

// The pieces of all the strings of one render, by their addresses.
class PieceIndex {
 public:
  // `piece.bytes` counts from `text`.
  void add(const char* text, const Piece& piece);

  // Appends the pieces of `text`, as they lie in a copy of it that starts at `offset`.
  void append_pieces(std::string_view text, int64_t offset, std::vector<Piece>& pieces) const;

 private:
  std::map<uintptr_t, Piece> by_end_;
};

// Joins the piece to the last one if it continues that.
void append_piece(std::vector<Piece>& pieces, const Piece& piece);

}  // namespace zrun::jinja
