// usage: uploader FOLDER ORG/REPO
#include <zrun/upload.h>

#include <cstdio>

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  try {
    std::puts(zrun::upload(argv[1], argv[2]).commit.c_str());
    return 0;
  } catch (const zrun::Error& error) {
    std::puts(error.what());
    return static_cast<int>(error.status());
  }
}
