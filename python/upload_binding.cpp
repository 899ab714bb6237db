#include <nanobind/stl/filesystem.h>
#include <zrun/upload.h>

#include "hub_upload/upload.h"
#include "python/bindings.h"

namespace zrun::python {
namespace {

nb::tuple fields_of(const FileProgress& file) {
  return nb::make_tuple(as_python_text(file.path), std::string(file.phase), file.done_bytes, file.size_bytes);
}

// Python's handlers of signals run only when it is asked, and this is called ten times a second.
void report_progress(const nb::callable& report, const TransferProgress& progress) {
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  nb::list active;
  for (const FileProgress& file : progress.active) active.append(fields_of(file));
  report(progress.total.done_bytes, progress.total.size_bytes, active);
}

nb::tuple upload_unlocked(const std::filesystem::path& source, const std::string& repo, const nb::dict& given,
                          const nb::callable& report) {
  UploadOptions options;
  const auto read = [&]<class Value>(const char* name, Value& value) {
    if (nb::try_cast(given[name], value)) return;
    throw nb::type_error(("zrun.upload's " + std::string(name) + " has the wrong type").c_str());
  };
  read("path_in_repo", options.path_in_repo);
  read("repo_type", options.repo_type);
  read("revision", options.revision);
  read("commit_message", options.commit_message);
  read("include", options.include);
  read("exclude", options.exclude);
  read("delete", options.delete_patterns);
  read("public", options.make_public);
  read("private", options.insists_on_private);
  read("create_pr", options.create_pull_request);
  read("token", options.token);
  options.progress = [&](const TransferProgress& progress) { report_progress(report, progress); };
  UploadResult result;
  {
    const nb::gil_scoped_release unlocked;
    result = hub::upload(source, repo, options, log_message);
  }
  return nb::make_tuple(as_python_text(result.url), as_python_text(result.commit), result.committed,
                        result.sent_bytes);
}

}  // namespace

void bind_upload(nb::module_& module) { module.def("upload", upload_unlocked); }

}  // namespace zrun::python
