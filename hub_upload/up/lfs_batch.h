#pragma once

#include <optional>
#include <variant>

#include "hub_upload/up/file_job.h"

// The messages of the Git LFS batch protocol, with Hugging Face's multipart extension.
namespace zrun::hub {

struct AlreadyStored {};

struct BasicUpload {
  proto::LfsAction put;
  std::optional<proto::LfsAction> verify;
};

using LfsOffer = std::variant<AlreadyStored, BasicUpload, proto::MultipartUpload>;

struct LfsObject {
  std::string sha256;  // Raw.
  int64_t size = 0;
};

// One call for them all. The map is by SHA-256, and lacks the objects that the server refuses.
std::map<std::string, LfsOffer> ask_for_lfs_uploads(const Destination& destination,
                                                    std::span<const LfsObject> objects, const Stop& stop);

// `sha256` is raw.
LfsOffer ask_for_lfs_upload(const Destination& destination, const FileJob& job, const std::string& sha256,
                            const Stop& stop);

HttpRequest lfs_request(std::string url, const Json& body);

// For the reply to a completion. S3 can put a failure in the body of a 200, and the Hub may wrap one in a
// status of its own.
HttpResponse with_failure_as_status(HttpResponse response);

}  // namespace zrun::hub
