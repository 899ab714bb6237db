#pragma once

#include <CLI/CLI.hpp>

#include "cli/zckpt/export.h"

namespace zrun {

// zckpt's commands that work on local checkpoints.
class ToolCommands {
 public:
  // Adds them to `app`, whose parsing then fills this object in.
  explicit ToolCommands(CLI::App& app);
  ToolCommands(const ToolCommands&) = delete;
  ToolCommands& operator=(const ToolCommands&) = delete;

  // Runs the chosen one under a progress display, and gives the exit status.
  int run() const;

 private:
  CLI::App& add_command(const std::string& name, const std::string& arguments, const std::string& description,
                        const std::string& footer);
  void add_export();
  tools::ExportRequest export_request() const;
  tools::Report answer(const tools::Observer& observer) const;

  CLI::App& app_;
  std::string checkpoint_;
  std::string other_folder_;
  bool json_ = false;
  std::string format_;
  std::optional<std::string> weight_type_;
  std::optional<int> ranks_;
  std::optional<int> stage_;
  bool single_group_ = false;
  std::optional<int64_t> sub_group_size_;
  std::optional<std::string> model_;
};

}  // namespace zrun
