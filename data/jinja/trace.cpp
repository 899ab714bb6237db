#include "data/jinja/trace.h"

namespace zrun::jinja {
namespace {

int64_t address_of(const char* text) { return static_cast<int64_t>(reinterpret_cast<uintptr_t>(text)); }

bool is_verbatim(const Piece& piece) { return piece.bytes.size() == std::ssize(piece.source); }

}  // namespace

void PieceIndex::add(const char* text, const Piece& piece) {
  const Range addresses = piece.bytes.shifted(address_of(text));
  if (!addresses.empty()) by_end_.insert_or_assign(addresses.end, Piece{addresses, piece.source});
}

void PieceIndex::append_pieces(std::string_view text, int64_t offset, std::vector<Piece>& pieces) const {
  if (text.empty()) return;
  const Range wanted = Range{0, std::ssize(text)}.shifted(address_of(text.begin()));
  for (auto next = by_end_.upper_bound(wanted.begin); next != by_end_.end(); ++next) {
    const auto& [addresses, source] = next->second;
    if (addresses.begin >= wanted.end) break;
    const Range shared = addresses.overlap(wanted);
    const std::string_view part =
        is_verbatim(next->second) ? source.substr(shared.begin - addresses.begin, shared.size()) : source;
    append_piece(pieces, {shared.shifted(offset - wanted.begin), part});
  }
}

void append_piece(std::vector<Piece>& pieces, const Piece& piece) {
  if (!pieces.empty() && pieces.back().bytes.end == piece.bytes.begin &&
      pieces.back().source.end() == piece.source.begin() &&
      is_verbatim(pieces.back()) == is_verbatim(piece)) {
    Piece& last = pieces.back();
    last = {{last.bytes.begin, piece.bytes.end}, {last.source.begin(), piece.source.end()}};
  } else {
    pieces.push_back(piece);
  }
}

}  // namespace zrun::jinja
