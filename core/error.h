#pragma once

#include <fmt/format.h>
#include <zrun/error.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace zrun {

// Wrong usage, configuration or input.
class InputError : public Error {
 public:
  template <class... Args>
  explicit InputError(fmt::format_string<Args...> format, Args&&... args)
      : Error(ExitStatus::bad_input, fmt::format(format, std::forward<Args>(args)...)) {}
};

// The disk, the memory or a library failed.
class SystemError : public Error {
 public:
  template <class... Args>
  explicit SystemError(fmt::format_string<Args...> format, Args&&... args)
      : Error(ExitStatus::failed, fmt::format(format, std::forward<Args>(args)...)) {}
};

// Memory ran out. Callers that know a better way out than `advice` can catch this and keep the shortage.
class OutOfMemory : public SystemError {
 public:
  OutOfMemory(const std::string& shortage, std::string_view advice)
      : SystemError("{}; {}", shortage, advice), shortage_length_(shortage.size()) {}
  std::string shortage() const { return {what(), shortage_length_}; }

 private:
  size_t shortage_length_;
};

// Any exception as a message and an exit status.
inline Error as_error(const std::exception& exception) {
  if (const auto* error = dynamic_cast<const Error*>(&exception)) return *error;
  const bool out_of_memory = dynamic_cast<const std::bad_alloc*>(&exception) != nullptr;
  return {ExitStatus::failed, out_of_memory ? "out of memory" : exception.what()};
}

[[noreturn]] inline void break_rule(const char* rule) {
  throw std::logic_error(std::string("internal error: expected ") + rule);
}

// Guards a rule that only a bug in the caller can break. It is small, so that the analyzer sees through it.
inline void expect(bool holds, const char* rule) {
  if (!holds) break_rule(rule);
}

}  // namespace zrun
