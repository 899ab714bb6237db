# A project of its own, because it needs clang and few of the sources. test/fuzz/run builds it.
cmake_minimum_required(VERSION 3.25)
project(zrun_fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)

find_package(fmt CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)
find_package(Protobuf CONFIG REQUIRED)
find_package(ZLIB REQUIRED)

set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
# protobuf and Abseil were built by g++ without sanitizers, and their headers must keep to that ABI.
add_compile_options(-O1 -gline-tables-only -ffunction-sections -fclang-abi-compat=17 ${sanitizers})
add_compile_definitions(NDEBUG NDEBUG_SANITIZER _GLIBCXX_ASSERTIONS ZRUN_VERSION="fuzz")
# Dropping what no target reaches spares building what it calls, such as the network.
add_link_options(${sanitizers} LINKER:--gc-sections,-z,start-stop-gc)

set(sources
  comm/call_ledger comm/control_coordinator comm/control_member comm/rendezvous
  core/file_operations core/file_system core/hash core/json core/numbers core/safetensors core/text
  hub_upload/api/digests hub_upload/net/tasks hub_upload/up/journal hub_upload/up/record_log
  test/fuzz/message_mutator)
list(TRANSFORM sources REPLACE "(.+)" "${root}/\\1.cpp")
# Whole, so that a file which is split off there needs no entry here.
foreach(folder checkpoint checkpoint/deepspeed checkpoint/torch data/jinja data/tokenizer)
  file(GLOB in_folder CONFIGURE_DEPENDS ${root}/${folder}/*.cpp)
  list(APPEND sources ${in_folder})
endforeach()
foreach(schema checkpoint control upload_journal)
  add_custom_command(
    OUTPUT proto/${schema}.pb.cc proto/${schema}.pb.h
    COMMAND protobuf::protoc --proto_path=${root} --cpp_out=${PROJECT_BINARY_DIR} proto/${schema}.proto
    DEPENDS ${root}/proto/${schema}.proto)
  list(APPEND sources proto/${schema}.pb.cc)
endforeach()

add_library(readers STATIC ${sources})
target_include_directories(readers PUBLIC ${root} ${root}/include ${PROJECT_BINARY_DIR})
target_link_libraries(readers PUBLIC fmt::fmt OpenSSL::Crypto pcre2-8 protobuf::libprotobuf utf8proc ZLIB::ZLIB)
target_precompile_headers(readers PRIVATE
  <algorithm> <chrono> <condition_variable> <deque> <filesystem> <functional> <map> <ranges> <set> <thread>
  <fmt/format.h> <google/protobuf/generated_message_reflection.h> <google/protobuf/message.h>)

file(GLOB targets CONFIGURE_DEPENDS *_fuzz.cpp)
foreach(source IN LISTS targets)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE readers)
  target_precompile_headers(${name} REUSE_FROM readers)
endforeach()
