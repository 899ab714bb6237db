#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/numbers.h"

namespace zrun {

// The opcodes, in protocol 2, that make one value.
struct Pickled {
  std::string opcodes;
};

namespace pickled {

using Items = std::vector<Pickled>;
using Entries = std::vector<std::pair<Pickled, Pickled>>;
using Members = std::vector<std::pair<std::string, Pickled>>;

Pickled none();
Pickled boolean(bool value);
Pickled integer(int64_t value);
Pickled real(double value);
Pickled text(std::string_view utf8);
Pickled tuple(const Items& items);
Pickled integer_tuple(const std::vector<int64_t>& values);
Pickled list(const Items& items);
Pickled mapping(const Entries& entries);
Pickled dict(const Members& members);
Pickled global(std::string_view module, std::string_view name);
Pickled call(const Pickled& callee, const Items& arguments);
// An object of class `type` with these attributes, made without its constructor.
Pickled instance(const Pickled& type, const Members& attributes);
Pickled persistent(const Pickled& id);

// A whole pickle.
std::string dump(const Pickled& root);

}  // namespace pickled
}  // namespace zrun
