# A user's project. It takes zrun from an installation, or with -DZRUN_GIT=URL from its repository.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

if(ZRUN_GIT)
  include(FetchContent)
  FetchContent_Declare(zrun GIT_REPOSITORY ${ZRUN_GIT} GIT_TAG main)
  FetchContent_MakeAvailable(zrun)
else()
  find_package(zrun 0.1 REQUIRED)
endif()

add_executable(uploader uploader.cpp)
target_link_libraries(uploader PRIVATE zrun::hub)

if(TARGET zrun::zrun)
  add_executable(trainer trainer.cpp)
  # zrun::zrun alone would do. Linking both libraries shows that they can share a process.
  target_link_libraries(trainer PRIVATE zrun::hub zrun::zrun)
endif()
