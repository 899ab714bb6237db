#include "hub_upload/xet/shard.h"

#include <utility>

#include "core/error.h"

namespace zrun::xet {
namespace {

// From huggingface/xet-core (Apache-2.0).
constexpr std::array<std::uint8_t, 32> shard_tag{
    0x48, 0x46, 0x52, 0x65, 0x70, 0x6f, 0x4d, 0x65, 0x74, 0x61, 0x44, 0x61, 0x74, 0x61, 0x00, 0x55,
    0x69, 0x67, 0x45, 0x6a, 0x7b, 0x81, 0x57, 0x83, 0xa5, 0xbd, 0xd9, 0x5c, 0xcd, 0xd1, 0x4a, 0xa9};
constexpr uint32_t shard_version = 2;
constexpr uint32_t has_verifications_flag = 1U << 31;
constexpr uint32_t has_sha256_flag = 1U << 30;

// A shard is a sequence of these records.
struct Record {
  Hash hash;
  std::array<uint32_t, 4> fields;
};
static_assert(sizeof(Record) == 48);

void append(std::string& body, const Record& record) {
  body.append(reinterpret_cast<const char*>(&record), sizeof record);
}

std::string assemble(std::string_view files, std::string_view listings) {
  Record end_of_section{};
  end_of_section.hash.fill(std::byte{0xff});
  std::string body;
  body.reserve(files.size() + listings.size() + 3 * sizeof(Record));
  append(body, {std::bit_cast<Hash>(shard_tag), {shard_version}});
  body += files;
  append(body, end_of_section);
  body += listings;
  append(body, end_of_section);
  return body;
}

// The Hub reads the digest through to_text, which reverses each 8 bytes.
Hash as_xet_hash(std::string_view sha256) {
  Hash hash;
  expect(sha256.size() == hash.size(), "a SHA-256 of 32 raw bytes");
  for (size_t i = 0; i < hash.size(); ++i) hash[i] = static_cast<std::byte>(sha256[i ^ 7U]);
  return hash;
}

uint32_t bytes_in(std::span<const Chunk> chunks) {
  uint32_t size = 0;
  for (const Chunk& chunk : chunks) size += static_cast<uint32_t>(chunk.size);
  return size;
}

}  // namespace

void ShardBuilder::add_xorb(std::span<const Chunk> chunks) { add_term(list_xorb(chunks), 0, chunks); }

void ShardBuilder::add_term(const Hash& xorb, int64_t first, std::span<const Chunk> chunks) {
  file_hasher_.add(chunks);
  const auto end = static_cast<uint32_t>(first + std::ssize(chunks));
  append(terms_, {xorb, {0, bytes_in(chunks), static_cast<uint32_t>(first), end}});
  append(verifications_, {verification_hash(chunks), {}});
}

Hash ShardBuilder::list_xorb(std::span<const Chunk> chunks) {
  expect(!chunks.empty(), "a xorb to have chunks");
  const Hash hash = xorb_hash(chunks);
  if (!listed_.insert(hash).second) return hash;

  // The last field is the serialised size. hf_xet leaves it 0 too, and a resumed upload would not know it.
  append(listings_, {hash, {0, static_cast<uint32_t>(chunks.size()), bytes_in(chunks), 0}});
  uint32_t offset = 0;
  for (const Chunk& chunk : chunks) {
    append(listings_, {chunk.hash, {offset, static_cast<uint32_t>(chunk.size)}});
    offset += static_cast<uint32_t>(chunk.size);
  }
  return hash;
}

int64_t ShardBuilder::listed_bytes() const { return std::ssize(listings_); }

std::string ShardBuilder::take_shard() {
  return assemble(std::exchange(files_, {}), std::exchange(listings_, {}));
}

Hash ShardBuilder::end_file(std::string_view sha256) {
  const Hash file_hash = std::exchange(file_hasher_, {}).finish();
  const auto term_count = static_cast<uint32_t>(terms_.size() / sizeof(Record));
  append(files_, {file_hash, {has_verifications_flag | has_sha256_flag, term_count}});
  files_ += std::exchange(terms_, {});
  files_ += std::exchange(verifications_, {});
  append(files_, {as_xet_hash(sha256), {}});
  return file_hash;
}

}  // namespace zrun::xet
