#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>

#include "comm/communicator.h"
#include "core/message.h"

// The module zrun._native, which only the package's own Python calls. zrun/_native.pyi describes it.
namespace zrun::python {

namespace nb = nanobind;

// zrun's threads take the interpreter's lock, so no call may wait for them while it holds that.
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

inline std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes as_python_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

// Messages may quote a file's name, which need not be UTF-8.
inline nb::object as_python_text(const std::string& text) {
  return as_python_bytes(text).attr("decode")("utf-8", "backslashreplace");
}

// From any thread.
void log_message(const Message& message);

void bind_optimizer(nb::module_& module);
void bind_upload(nb::module_& module);

// Collectives of CPU tensors, executed by a Python object, a zrun._peers.TorchPeers. Its methods are called
// on the stream's thread, except `exchange`.
std::unique_ptr<Communicator> make_hosted_communicator(nb::object peers);

}  // namespace zrun::python
