#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>

namespace zrun::jinja {

// Template turns this into an InputError. Code that works on values knows no line, so the interpreter adds
// it.
struct Refusal : std::runtime_error {
  Refusal(int at_line, const std::string& message) : std::runtime_error(message), line(at_line) {}
  int line;
};

template <class... Args>
[[noreturn]] void refuse_at(int line, fmt::format_string<Args...> format, Args&&... args) {
  throw Refusal(line, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw Refusal(0, fmt::format(format, std::forward<Args>(args)...));
}

// Throws for a feature that Jinja may support but zrun does not.
[[noreturn]] inline void refuse_lacking(std::string_view feature, int line = 0) {
  refuse_at(line, "zrun does not support {}; write the template without it, or use a pre-tokenized dataset",
            feature);
}

// Throws for a syntax error that Jinja also rejects.
[[noreturn]] inline void refuse_syntax(int line, std::string_view cause) {
  refuse_at(line, "{}; correct the template", cause);
}

[[noreturn]] inline void refuse_misuse(std::string_view cause) {
  refuse("{}; check that the data has the form that the template expects", cause);
}

// Counts one level of recursion for as long as it lives.
class Descent {
 public:
  Descent(int& depth, int limit, std::string_view what, int line = 0) : depth_(depth) {
    if (depth >= limit) refuse_at(line, "{} are nested more than {} deep; nest them less", what, limit);
    ++depth_;
  }
  Descent(const Descent&) = delete;
  Descent& operator=(const Descent&) = delete;
  ~Descent() { --depth_; }

 private:
  int& depth_;
};

}  // namespace zrun::jinja
