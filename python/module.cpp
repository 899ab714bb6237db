#include <zrun/error.h>

#include "python/bindings.h"

namespace zrun::python {
namespace {

void raise_in_python(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object type = nb::module_::import_("zrun._reporting").attr("Error");
    PyErr_SetObject(type.ptr(), type(as_python_text(error.what()), static_cast<int>(error.status())).ptr());
  }
}

}  // namespace

void log_message(const Message& message) {
  const nb::gil_scoped_acquire locked;
  try {
    nb::module_::import_("zrun._reporting")
        .attr("log")(as_python_text(message.line()), message.level != Level::info);
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("zrun's log");
  }
}

}  // namespace zrun::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param): the macro's own signature.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(zrun::python::raise_in_python);
  module.attr("version") = ZRUN_VERSION;
  zrun::python::bind_optimizer(module);
  zrun::python::bind_upload(module);
}
