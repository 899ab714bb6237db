#include "hub_upload/self_test/findings.h"

#include <openssl/rand.h>

namespace zrun::hub {

void Findings::answer(std::string name, bool is_best, std::string if_so, std::string if_not) {
  add({std::move(name), is_best ? Finding::Verdict::ok : Finding::Verdict::note,
       is_best ? std::move(if_so) : std::move(if_not)});
}

bool Findings::attempt(const std::string& name, const std::function<void()>& work) {
  board_.say("checking: " + name);
  try {
    work();
    return true;
  } catch (const Error& error) {
    throw_if_stopped(stop_);
    add({name, Finding::Verdict::failed, error.what()});
    return false;
  }
}

bool Findings::check(const std::string& name, const std::function<std::string()>& work) {
  return attempt(name, [&] { add({name, Finding::Verdict::ok, work()}); });
}

std::string fresh_noise(int64_t size) {
  std::string bytes(size, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), static_cast<int>(size)) != 1) {
    throw SystemError("OpenSSL gives no random bytes");
  }
  return bytes;
}

}  // namespace zrun::hub
