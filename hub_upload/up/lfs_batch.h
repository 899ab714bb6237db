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

// `sha256` is raw.
LfsOffer ask_for_lfs_upload(const Destination& destination, const FileJob& job, const std::string& sha256,
                            const Stop& stop);

HttpRequest lfs_request(std::string url, const Json& body);

}  // namespace zrun::hub
