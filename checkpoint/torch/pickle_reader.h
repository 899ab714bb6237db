#pragma once

#include <deque>
#include <ranges>

#include "core/file_system.h"

namespace zrun {

constexpr int64_t max_pickle_bytes = 64 * mebi;
constexpr int64_t max_pickle_values = 2 * mebi;
constexpr int64_t max_pickle_operations = 4 * mebi;

// A node of a graph that may have cycles and any depth, so never walk it recursively.
// A lookup that finds nothing gives a value of kind `none`, so lookups can be chained.
struct PickleValue {
  enum class Kind {
    none,
    integer,  // Booleans too.
    real,
    text,
    sequence,    // A tuple, list or set.
    dict,        // `items` are keys and values in turn.
    global,      // `items` are its module and name. Nothing is imported.
    call,        // A recorded call of `callee`, never executed. `items` were then added to its result.
    persistent,  // `arguments` is the id.
    opaque,      // Bytes, an integer beyond 64 bits, and whatever else a checkpoint's state never is.
  };

  Kind kind = Kind::none;
  int64_t integer = 0;
  double real = 0;
  std::string_view text;
  std::vector<const PickleValue*> items;
  const PickleValue* callee = nullptr;
  const PickleValue* arguments = nullptr;

  bool is_none() const { return kind == Kind::none; }
  bool is_global(std::string_view module, std::string_view name) const;
  std::optional<double> number() const;

  // The length of a sequence, or 0 for any other value.
  int64_t size() const { return kind == Kind::sequence ? std::ssize(items) : 0; }
  const PickleValue& at(int64_t index) const;

  // The key-value pairs of a dict, or of a call whose result was filled like one, such as an OrderedDict.
  auto entries() const {
    const size_t count = kind == Kind::dict || kind == Kind::call ? items.size() / 2 : 0;
    return std::views::iota(size_t{0}, count) | std::views::transform([this](size_t index) {
             return std::pair<const PickleValue&, const PickleValue&>(*items[2 * index],
                                                                      *items[(2 * index) + 1]);
           });
  }
  // Searches the entries one by one.
  const PickleValue& operator[](std::string_view key) const;

  // The arguments, if this is a call of that global.
  const PickleValue& arguments_of(std::string_view module, std::string_view name) const;
};

// A parsed pickle of protocol 0 to 5. It owns all its values, which only point at each other: so a memoized
// value is never copied, and neither parsing nor destruction recurses.
class Pickle {
 public:
  // Parses the pickle that `bytes` start with. Throws an InputError that names `path`.
  Pickle(std::string bytes, const Path& path);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const PickleValue& root() const { return *root_; }
  const std::deque<PickleValue>& values() const { return values_; }
  int64_t size_bytes() const { return size_bytes_; }

 private:
  std::string bytes_;
  std::deque<PickleValue> values_;
  const PickleValue* root_ = nullptr;
  int64_t size_bytes_ = 0;
};

}  // namespace zrun
