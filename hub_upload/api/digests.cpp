#include "hub_upload/api/digests.h"

// Only OpenSSL's deprecated interface exposes a hash's state. It runs the same assembly as the new one.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/evp.h>
#include <openssl/sha.h>

#include <cstring>

#include "core/hash.h"

namespace zrun::hub {
namespace {

constexpr size_t chaining_bytes = sizeof(SHA256_CTX::h);

unsigned char* writable(std::string& bytes) { return reinterpret_cast<unsigned char*>(bytes.data()); }

}  // namespace

struct ResumableSha256::Context : SHA256_CTX {};

ResumableSha256::~ResumableSha256() = default;

ResumableSha256::ResumableSha256() : context_(std::make_unique<Context>()) { SHA256_Init(context_.get()); }

ResumableSha256::ResumableSha256(std::string_view state, int64_t hashed_bytes) : ResumableSha256() {
  if (hashed_bytes == 0) return;
  const auto pending_bytes = static_cast<size_t>(hashed_bytes % SHA256_CBLOCK);
  expect(state.size() == chaining_bytes + pending_bytes, "a saved hash that fits its length");
  std::memcpy(context_->h, state.data(), chaining_bytes);
  const uint64_t bits = (hashed_bytes - pending_bytes) * 8;
  context_->Nl = static_cast<uint32_t>(bits);
  context_->Nh = static_cast<uint32_t>(bits >> 32);
  update(bytes_of(state.substr(chaining_bytes)));
}

void ResumableSha256::update(std::span<const std::byte> bytes) {
  SHA256_Update(context_.get(), bytes.data(), bytes.size());
}

std::string ResumableSha256::state() const {
  return std::string(reinterpret_cast<const char*>(context_->h), chaining_bytes) +
         std::string(reinterpret_cast<const char*>(context_->data), context_->num);
}

std::string ResumableSha256::finish() {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256_Final(writable(digest), context_.get());
  return digest;
}

void read_in_blocks(const File& file, Range range, ProgressTracker::Entry& progress, const Stop& stop,
                    const std::function<void(std::span<const std::byte>)>& visit) {
  constexpr int64_t block_bytes = 256 * kibi;  // Small enough to stay in the CPU cache.
  std::vector<std::byte> buffer(std::min(range.size(), block_bytes));
  for_each_chunk(range, block_bytes, [&](Range block) {
    throw_if_stopped(stop);
    const std::span bytes = std::span(buffer).first(block.size());
    file.read_at(block.begin, bytes);
    visit(bytes);
    progress.advance(block.size());
  });
}

std::string git_blob_id(const File& file, std::string_view other_id, ProgressTracker::Entry& progress,
                        const Stop& stop) {
  const int64_t size = file.size();
  const EVP_MD* algorithm = is_hex(other_id, 64) ? EVP_sha256() : EVP_sha1();
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  if (!context || EVP_DigestInit_ex(context.get(), algorithm, nullptr) != 1) {
    throw SystemError("OpenSSL does not provide {}", EVP_MD_get0_name(algorithm));
  }
  const std::string header = fmt::format("blob {}", size);
  EVP_DigestUpdate(context.get(), header.c_str(), header.size() + 1);
  read_in_blocks(file, {0, size}, progress, stop, [&](std::span<const std::byte> bytes) {
    EVP_DigestUpdate(context.get(), bytes.data(), bytes.size());
  });
  std::string digest(EVP_MD_get_size(algorithm), '\0');
  EVP_DigestFinal_ex(context.get(), writable(digest), nullptr);
  return to_hex(digest);
}

bool has_content(const File& file, const RemoteFile& remote, ProgressTracker::Entry& progress,
                 const Stop& stop) {
  if (file.size() != remote.size) return false;
  progress.begin_reading("checking");
  if (remote.sha256.empty()) return git_blob_id(file, remote.blob_id, progress, stop) == remote.blob_id;
  Sha256 hash;
  read_in_blocks(file, {0, remote.size}, progress, stop,
                 [&](std::span<const std::byte> bytes) { hash.update(bytes); });
  return to_hex(hash.finish()) == remote.sha256;
}

std::string to_base64(std::string_view bytes) {
  std::string text(4 * ceil_div(std::ssize(bytes), 3), '\0');
  EVP_EncodeBlock(writable(text), reinterpret_cast<const unsigned char*>(bytes.data()),
                  static_cast<int>(bytes.size()));
  return text;
}

std::string from_base64_url(std::string text) {
  const size_t size = text.size() * 3 / 4;
  std::ranges::replace(text, '-', '+');
  std::ranges::replace(text, '_', '/');
  text.append((4 - (text.size() % 4)) % 4, '=');
  std::string bytes(text.size(), '\0');
  if (EVP_DecodeBlock(writable(bytes), writable(text), static_cast<int>(text.size())) < 0) return "";
  bytes.resize(size);
  return bytes;
}

}  // namespace zrun::hub
