// A program that calls zrun::upload and leaves every signal alone. It takes a JSON object of what to do, and
// prints one of what it saw.

#include <zrun/upload.h>

#include <csignal>
#include <future>
#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

namespace {

using Json = nlohmann::json;

struct OwnFailure {};  // Not even a std::exception.

std::vector<void (*)(int)> signal_handlers() {
  std::vector<void (*)(int)> handlers;
  for (int signal = 1; signal < SIGRTMIN; ++signal) {
    struct sigaction action{};
    ::sigaction(signal, nullptr, &action);
    handlers.push_back(action.sa_handler);
  }
  return handlers;
}

bool blocks_broken_pipe() {
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  return sigismember(&blocked, SIGPIPE) == 1;
}

Json describe(const zrun::FileProgress& file) {
  return {{"path", file.path}, {"done", file.done_bytes}, {"size", file.size_bytes}};
}

Json watch_upload(const Json& task, const std::string& repo) {
  Json seen{{"notes", Json::array()}, {"reports", Json::array()}, {"calls_elsewhere", 0}, {"late_calls", 0}};
  const std::thread::id caller = std::this_thread::get_id();
  const auto started = std::chrono::steady_clock::now();
  const auto seconds = [&] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  };
  bool has_thrown = false;
  const auto enter = [&](bool should_throw) {
    if (std::this_thread::get_id() != caller) seen["calls_elsewhere"] = 1;
    if (has_thrown) seen["late_calls"] = 1;
    has_thrown |= should_throw;
    if (should_throw) throw OwnFailure();
  };
  std::stop_source stopper;
  if (task.contains("stop_first")) stopper.request_stop();

  zrun::UploadOptions options{.endpoint = task.value("endpoint", ""),
                              .token = task.value("token", ""),
                              .connections = task.value("connections", 2),
                              .stop = stopper.get_token()};
  options.notify = [&](const std::string& line) {
    enter(task.contains("throw_at_note"));
    seen["notes"].push_back(line);
  };
  options.progress = [&](const zrun::TransferProgress& progress) {
    const auto has_passed = [&](const char* key, double value) { return value >= task.value(key, 1e300); };
    const auto done_bytes = static_cast<double>(progress.total.done_bytes);
    Json report{
        {"seconds", seconds()}, {"total", describe(progress.total)}, {"files_done", progress.files_done}};
    for (const zrun::FileProgress& file : progress.active) report["active"].push_back(describe(file));
    seen["reports"].push_back(report);
    enter(has_passed("throw_at_bytes", done_bytes) || has_passed("throw_at_seconds", seconds()));
    if (has_passed("stop_at_bytes", done_bytes)) std::thread([&] { stopper.request_stop(); }).join();
  };
  try {
    const zrun::UploadResult result = zrun::upload("ckpt", repo, options);
    seen["result"] = {{"commit", result.commit}, {"kept", result.kept_bytes}, {"retries", result.retries}};
  } catch (const zrun::Error& error) {
    seen["error"] = {{"message", error.what()}, {"status", static_cast<int>(error.status())}};
  } catch (const OwnFailure&) {
    seen["own_failure"] = true;
  }
  seen["seconds"] = seconds();
  return seen;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const Json task = Json::parse(argv[1]);
  std::thread([] {}).join();  // With its first thread, glibc takes a signal of its own.
  const auto handlers = signal_handlers();
  std::future<Json> other;
  if (task.contains("second_repo")) {
    other = std::async(std::launch::async, [&] { return watch_upload(task, task["second_repo"]); });
  }
  Json seen = watch_upload(task, task["repo"]);
  if (other.valid()) seen["second"] = other.get();
  seen["signals_changed"] = signal_handlers() != handlers || blocks_broken_pipe();
  std::cout << seen << "\n";
}
