#include "runtime/session/shared_lists.h"

#include <algorithm>
#include "comm/every_rank.h"
#include "core/hash.h"
#include "core/numbers.h"

namespace zrun {

void require_same_arguments(std::string_view call, const std::string& arguments, JobControl& ranks) {
  const std::optional<int> other = first_to_differ(ranks, std::string(call) + sha256(arguments));
  if (!other) return;
  throw SharedError(ExitStatus::bad_input,
                    "rank {} did not call {} with the arguments of rank 0; give every rank the "
                    "whole list, and zrun divides the work",
                    *other, call);
}

std::vector<std::string> exchange_in_pieces(const std::string& message, JobControl& ranks) {
  const size_t piece_bytes = ceil_div(4 * mebi, ranks.ranks());
  std::vector<std::string> messages(ranks.ranks());
  bool more = true;
  for (size_t offset = 0; more; offset += piece_bytes) {
    const std::vector<std::string> pieces =
        ranks.exchange(message.substr(std::min(offset, message.size()), piece_bytes));
    for (size_t rank = 0; rank < pieces.size(); ++rank) messages[rank] += pieces[rank];
    more = std::ranges::any_of(pieces, [&](const std::string& piece) { return piece.size() == piece_bytes; });
  }
  return messages;
}

}  // namespace zrun
