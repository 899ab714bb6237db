#include "runtime/train/reporting/profile.h"

#include <random>

#include "checkpoint/output_folder.h"
#include "comm/every_rank.h"
#include "core/file_operations.h"
#include "core/host_name.h"
#include "core/json.h"

namespace zrun {
namespace {

constexpr std::array lane_names{"host", "compute", "communication", "to device", "to host", "saving"};

// In the Trace Event format, with a process for each rank and a thread for each lane.
std::string events_of(const Trace& trace, int rank) {
  const auto thread_of = [&](size_t lane) { return (10 * (static_cast<size_t>(rank) + 1)) + lane; };
  const auto naming = [&](const char* what, size_t lane, const std::string& name) {
    return fmt::format(R"({{"ph":"M","name":"{}","pid":{},"tid":{},"args":{{"name":{}}}}})", what, rank + 1,
                       thread_of(lane), Json(printable_line(name)).dump());
  };
  std::string text = naming("process_name", 0, fmt::format("rank {} on {}", rank, host_name()));
  std::array<bool, lane_names.size()> named{};
  for (const auto& [label, begin_s, end_s] : trace.spans()) {
    const auto lane = static_cast<size_t>(label.lane);
    if (!std::exchange(named.at(lane), true)) {
      text += ",\n" + naming("thread_name", lane, lane_names.at(lane));
    }
    text += fmt::format(
        ",\n"
        R"({{"ph":"X","name":"{} {}","cat":"{}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f}}})",
        label.name, label.number, lane_names.at(lane), rank + 1, thread_of(lane), begin_s * 1e6,
        (end_s - begin_s) * 1e6);
  }
  return text;
}

}  // namespace

void write_profile(const Trace& trace, const Path& output_dir, FileSystem& files, JobControl& job,
                   const Notify& notify) {
  // The name is new, as for a save, because another host may remember an earlier folder of that name.
  const Path parts = OutputFolder(files, output_dir)
                         .staging("profile-" + job.exchange(std::to_string(std::random_device()())).front());
  const Path result = output_dir / "profile.json";
  try {
    on_every_rank(job, [&] {
      files.make_folders(parts);
      write_file(files, parts / std::to_string(job.rank()), events_of(trace, job.rank()));
    });
    on_first_rank(job, [&] {
      auto whole = files.open(parts / "whole", OpenMode::create);
      int64_t size = 0;
      const auto append = [&](const std::string& text) {
        whole->write_at(std::exchange(size, size + std::ssize(text)), bytes_of(text));
      };
      for (int rank = 0; rank < job.ranks(); ++rank) {
        append((rank == 0 ? "{\"traceEvents\":[\n" : ",\n") +
               read_file(files, parts / std::to_string(rank), gibi));
      }
      append("\n]}\n");
      whole.reset();
      OutputFolder(files, output_dir)
          .make_way_for(result.filename(), "{\"traceEvents\":[\n{\"ph\":\"M\",\"name\":\"process_name\"");
      files.rename(parts / "whole", result);
    });
    notify(fmt::format(
        "wrote {}, which you can open in Perfetto{}", result.string(),
        trace.has_dropped_spans() ? "; it shows the streams' work for the first steps only" : ""));
  } catch (const SharedError& error) {
    notify(warning("the profile was not written: {}", error.what()));
  }
  std::error_code ignored;
  if (job.rank() == 0) std::filesystem::remove_all(parts, ignored);
}

void write_operation_times(const OperationTimes& times, int64_t steps, const Path& output_dir,
                           FileSystem& files, const Notify& notify) {
  const auto per_step = [&](auto total) { return static_cast<double>(total) / static_cast<double>(steps); };
  std::vector<OrderedJson> operations;
  for (const auto& [name, total] : times.totals()) {
    OrderedJson entry{{"name", name},
                      {"calls_per_step", per_step(total.calls)},
                      {"seconds_per_step", per_step(total.seconds)}};
    if (total.flops > 0) entry["tflops"] = total.flops / total.seconds / 1e12;
    operations.push_back(std::move(entry));
  }
  std::ranges::stable_sort(operations, std::greater{},
                           [](const OrderedJson& entry) { return entry["seconds_per_step"].get<double>(); });
  const OrderedJson report{{"format_version", 1}, {"steps", steps}, {"operations", operations}};
  const Path result = output_dir / "profile-operations.json";
  try {
    OutputFolder(files, output_dir).make_way_for(result.filename(), "{\n  \"format_version\": 1,\n");
    replace_file(files, result, report.dump(2) + "\n", output_dir / ".zrun-incomplete-operations");
    notify(fmt::format("wrote {}, with the GPU's time by operation", result.string()));
  } catch (const Error& error) {
    notify(warning("the times by operation were not written: {}", error.what()));
  }
}

}  // namespace zrun
