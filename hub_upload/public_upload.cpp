#include <zrun/upload.h>

#include "hub_upload/upload.h"

namespace zrun {
namespace {

// Written so that NaN fails.
void require_between(const char* option, double value, double least, double most) {
  if (value >= least && value <= most) return;
  throw InputError("the upload's {} must be from {:g} to {:g}, not {:g}", option, least, most, value);
}

hub::HubSettings settings_for(const UploadOptions& options) {
  require_between("connections", options.connections, 1, hub::connections_limit);
  require_between("timeout", options.timeout.count(), hub::min_timeout_s, hub::max_wait_s);
  require_between("retry_for", options.retry_for.count(), 0, hub::max_wait_s);
  if (options.limit_bytes_per_s != 0) {
    require_between("limit_bytes_per_s", options.limit_bytes_per_s, hub::min_rate_limit, hub::max_rate_limit);
  }
  hub::HubSettings settings = hub::HubSettings::from_environment(options.endpoint, options.token);
  settings.max_connections = options.connections;
  settings.retry_for_s = options.retry_for.count();
  settings.network.idle_timeout_s = options.timeout.count();
  settings.network.send_limit_bytes_per_s = options.limit_bytes_per_s;
  return settings;
}

}  // namespace

UploadResult upload(const std::filesystem::path& source, const std::string& repo,
                    const UploadOptions& options) {
  return hub::upload(source, repo, options, [&](const Message& message) {
    if (options.notify) options.notify(message.line());
  });
}

UploadResult hub::upload(const Path& source, const std::string& repo, const UploadOptions& options,
                         const Notify& notify) {
  hub::Observer observer{.notify = notify, .stop = options.stop};
  // By reference, so that a callback with state of its own sees all of its calls.
  if (options.progress) observer.progress = std::cref(options.progress);
  return hub::upload(settings_for(options), {options, source, repo}, observer);
}

}  // namespace zrun
