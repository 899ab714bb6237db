#pragma once

#include <zrun/upload.h>

#include <memory>
#include <string>

#include "hub_upload/net/http.h"
#include "hub_upload/net/tasks.h"

namespace zrun::hub {

struct NetworkOptions {
  // A connection is dropped after this long without traffic.
  double idle_timeout_s = UploadOptions().timeout.count();
  // The limit for all request bodies together; 0 means no limit.
  double send_limit_bytes_per_s = 0;
  // Certificate authorities. If these are empty, libcurl uses its defaults.
  std::string ca_file;
  std::string ca_folder;
};

// Runs the requests of any number of threads on one network thread, over connections that they share.
// It makes one attempt at each and follows no redirect.
class HttpClient {
 public:
  // While `has_queue` returns true, a request that is only waiting for its reply delays nothing, and is not
  // resent.
  HttpClient(NetworkOptions options, std::function<bool()> has_queue);
  ~HttpClient();

  HttpResponse perform(const HttpRequest& request, const Stop& stop);

  // All payload bytes so far, including those of failed attempts.
  int64_t moved_bytes() const;

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace zrun::hub
