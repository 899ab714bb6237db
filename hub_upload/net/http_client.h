#pragma once

#include <zrun/upload.h>

#include <memory>
#include <string>

#include "hub_upload/net/http.h"
#include "hub_upload/net/tasks.h"

namespace zrun::hub {

struct NetworkOptions {
  // A connection on which nothing moves for this long is given up.
  double silence_limit_s = UploadOptions().timeout.count();
  // For all request bodies together; 0 is no limit.
  double send_limit_bytes_per_s = 0;
  // Certificate authorities; libcurl's own where empty.
  std::string ca_file;
  std::string ca_folder;
};

// Runs the requests of any number of threads on one network thread, over connections that they share.
// It makes one attempt at each and follows no redirect.
class HttpClient {
 public:
  // While `has_queue`, a request that only waits for its reply holds nothing up, and is not sent again.
  HttpClient(NetworkOptions options, std::function<bool()> has_queue);
  ~HttpClient();

  HttpResponse perform(const HttpRequest& request, const Stop& stop);

  // All payload so far, including that of attempts that failed.
  int64_t moved_bytes() const;

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace zrun::hub
