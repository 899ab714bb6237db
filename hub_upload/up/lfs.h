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

// Makes one call for all objects. The result is keyed by SHA-256, and omits objects that the server rejects.
std::map<std::string, LfsOffer> request_lfs_uploads(const Destination& destination,
                                                    std::span<const LfsObject> objects, const Stop& stop);

// `sha256` is raw.
LfsOffer request_lfs_upload(const Destination& destination, const FileJob& job, const std::string& sha256,
                            const Stop& stop);

HttpRequest lfs_request(std::string url, const Json& body);
// `etags` is keyed by part number.
HttpRequest completion_request(const proto::MultipartUpload& upload, const std::map<int, std::string>& etags);

// Normalizes the reply to a completion request. S3 can report a failure in the body of a 200, and the Hub may
// wrap S3's failure in its own status.
HttpResponse with_failure_as_status(HttpResponse response);

// Sends a file through Git LFS, in parts if the server offers that. Its SHA-256 must be in the journal. The
// first attempt uses `offer`, if a batch call for several files has provided one.
void send_by_lfs(const Destination& destination, FileJob& job, std::optional<LfsOffer> offer,
                 const Stop& stop);

}  // namespace zrun::hub
