find_package(Boost 1.74 CONFIG REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(hwy 1.2 CONFIG REQUIRED)
find_package(nlohmann_json 3.11 CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)
find_package(Threads REQUIRED)

# Only protobuf's own package file knows its Abseil dependencies; some distributions ship without it.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()

find_package(PkgConfig REQUIRED)
pkg_check_modules(curl REQUIRED IMPORTED_TARGET libcurl>=7.85)
pkg_check_modules(lz4 REQUIRED IMPORTED_TARGET liblz4)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)

if(ZRUN_BUILD_PROGRAMS)
  find_package(CLI11 CONFIG REQUIRED)
endif()

if(ZRUN_UPLOADER_ONLY)
  return()
endif()

find_package(dnnl 3 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(yaml-cpp CONFIG REQUIRED)
find_package(ZLIB 1.2.9 REQUIRED)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8>=10.40)

if(ZRUN_WITH_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED COMPONENTS CXX)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/Cuda.cmake)
