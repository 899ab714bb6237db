#pragma once

#include <CLI/CLI.hpp>
#include <functional>

#include "cli/command.h"
#include "hub_upload/api/progress_tracker.h"
#include "hub_upload/api/settings.h"

// The options and the progress display that zupload and `zckpt pull` share.
namespace zrun {

struct TransferFlags {
  void add_to(CLI::App& app, std::string& repo_type, std::string& revision, std::vector<std::string>& include,
              std::vector<std::string>& exclude);

  // The settings from the environment, with these flags applied.
  hub::HubSettings settings() const;
  // Forwards the messages that --quiet lets through.
  Notify filtered(const Notify& notify) const;

  bool json = false;
  bool quiet = false;
  int connections = hub::HubSettings().max_connections;
  std::optional<double> timeout_s;
  double retry_for_s = hub::HubSettings().retry_for_s;
};

// Like run_command. `transfer` returns the text to print as the result.
int run_transfer(const std::string& program, const TransferFlags& flags,
                 const std::function<std::string(const hub::Observer&)>& transfer);

}  // namespace zrun
