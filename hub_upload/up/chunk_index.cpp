#include "hub_upload/up/chunk_index.h"

#include <cstring>
#include <numeric>

#include "core/hash.h"
#include "proto/upload_journal.pb.h"

namespace zrun::hub {

Path chunk_index_path(const Path& folder, const std::string& repo_url, const std::string& sha256_in_hex) {
  return folder / fmt::format("{}{}", to_hex(sha256(repo_url + "\n" + sha256_in_hex)), chunk_index_extension);
}

ChunkIndex::Key ChunkIndex::key_of(const xet::Chunk& chunk) {
  Key key;
  std::memcpy(key.data(), chunk.hash.data(), key.size());
  return key;
}

ChunkIndex ChunkIndex::read(const Path& path) {
  ChunkIndex index;
  RecordLog log;
  if (!local_files().exists(path) || !log.try_open(path, [](const Message& /*message*/) {})) return index;
  log.for_each([&](const std::string& bytes) {
    proto::ChunkRun run;
    if (!run.ParseFromString(bytes) || run.format_version() != chunk_index_format_version ||
        run.xorb().size() != sizeof(xet::Hash)) {
      return;
    }
    const auto xorb = static_cast<uint32_t>(index.xorbs_.size());
    std::memcpy(index.xorbs_.emplace_back().data(), run.xorb().data(), sizeof(xet::Hash));
    for (uint32_t number = 0; number < run.chunk_keys().size() / sizeof(Key); ++number) {
      Entry& entry = index.entries_.emplace_back(Entry{{}, xorb, run.first_chunk() + number});
      std::memcpy(entry.key.data(), run.chunk_keys().data() + (number * sizeof(Key)), sizeof(Key));
    }
  });
  index.by_key_.resize(index.entries_.size());
  std::iota(index.by_key_.begin(), index.by_key_.end(), 0U);
  std::ranges::stable_sort(index.by_key_, {}, [&](uint32_t place) { return index.entries_[place].key; });
  return index;
}

void ChunkIndex::append(RecordLog& log, const Term& term) {
  proto::ChunkRun run;
  run.set_format_version(chunk_index_format_version);
  run.set_xorb(std::string(reinterpret_cast<const char*>(term.xorb.data()), term.xorb.size()));
  run.set_first_chunk(static_cast<uint32_t>(term.first_chunk));
  for (const xet::Chunk& chunk : term.chunks) {
    run.mutable_chunk_keys()->append(reinterpret_cast<const char*>(chunk.hash.data()), sizeof(Key));
  }
  log.append(run.SerializeAsString());
}

std::optional<Term> ChunkIndex::known_start_of(std::span<const xet::Chunk> chunks) const {
  const Key key = key_of(chunks.front());
  const auto found =
      std::ranges::lower_bound(by_key_, key, {}, [&](uint32_t place) { return entries_[place].key; });
  if (found == by_key_.end() || entries_[*found].key != key) return std::nullopt;
  const std::span known = std::span(entries_).subspan(*found);
  const xet::Hash& xorb = xorbs_[known.front().xorb];
  size_t count = 1;
  while (count < std::min(chunks.size(), known.size()) && known[count].key == key_of(chunks[count]) &&
         xorbs_[known[count].xorb] == xorb && known[count].chunk == known.front().chunk + count) {
    ++count;
  }
  return Term{xorb, known.front().chunk, chunks.first(count)};
}

Packing ChunkIndex::pack(std::span<const xet::Chunk> chunks) const {
  // Each term costs every download a request, so a shorter run of known chunks is sent again. A run at either
  // end of the range is kept, because it is usually the tail of a longer run.
  constexpr size_t min_chunks = 4;
  Packing packing;
  for (size_t at = 0; at < chunks.size();) {
    const std::optional<Term> known = known_start_of(chunks.subspan(at));
    const size_t count = known ? known->chunks.size() : 1;
    if (known && (count >= min_chunks || at == 0 || at + count == chunks.size())) {
      packing.terms.push_back(*known);
    } else {
      if (packing.terms.empty() || !packing.terms.back().is_new) {
        packing.terms.push_back({{}, std::ssize(packing.new_chunks), chunks.subspan(at, 0), true});
      }
      std::span<const xet::Chunk>& run = packing.terms.back().chunks;
      run = {run.data(), run.size() + count};
      std::ranges::copy(chunks.subspan(at, count), std::back_inserter(packing.new_chunks));
    }
    at += count;
  }
  if (!packing.new_chunks.empty()) packing.new_xorb = xet::xorb_hash(packing.new_chunks);
  for (Term& term : packing.terms) {
    if (term.is_new) term.xorb = packing.new_xorb;
  }
  return packing;
}

}  // namespace zrun::hub
