#pragma once

#include <cstring>

#include "comm/job_control.h"

// For calls in which every rank has the whole list of arguments, and needs the whole list of results.
namespace zrun {

template <class Value>
void append_list(std::string& bytes, const std::vector<Value>& values) {
  const size_t count = values.size();
  bytes.append(reinterpret_cast<const char*>(&count), sizeof count);
  bytes.append(reinterpret_cast<const char*>(values.data()), count * sizeof(Value));
}

// Collective. Throws on every rank unless all have the same `arguments` for the function named `call`.
void require_same_arguments(std::string_view call, const std::string& arguments, JobControl& ranks);

// Collective. JobControl::exchange for messages of any size.
std::vector<std::string> exchange_in_pieces(const std::string& message, JobControl& ranks);

// Collective. Each list is filled on one rank at most, and then on all.
template <class Value>
void share_lists(std::vector<std::vector<Value>>& lists, JobControl& ranks) {
  std::string own;
  for (size_t index = 0; index < lists.size(); ++index) {
    if (lists[index].empty()) continue;
    own.append(reinterpret_cast<const char*>(&index), sizeof index);
    append_list(own, lists[index]);
  }
  for (std::string_view rest : exchange_in_pieces(own, ranks)) {
    const auto take = [&](void* to, size_t bytes) {
      expect(bytes <= rest.size(), "whole lists from every rank");
      std::memcpy(to, rest.data(), bytes);
      rest.remove_prefix(bytes);
    };
    while (!rest.empty()) {
      size_t index = 0;
      size_t count = 0;
      take(&index, sizeof index);
      take(&count, sizeof count);
      lists.at(index).resize(count);
      take(lists[index].data(), count * sizeof(Value));
    }
  }
}

}  // namespace zrun
