#pragma once

#include <memory>
#include <optional>
#include <string>

namespace zrun {

// A regular expression for the names of modules or tensors, as Python's re.match or re.fullmatch applies it.
class NamePattern {
 public:
  enum class Extent { start, whole };

  // `origin` starts any error message. Throws an InputError if the pattern is invalid.
  NamePattern(const std::string& pattern, std::string origin, Extent extent = Extent::start);

  // On a match, returns the first capture group, or an empty string if the pattern has none.
  std::optional<std::string> match(const std::string& name) const;

 private:
  std::string origin_;
  std::shared_ptr<void> code_;
};

}  // namespace zrun
