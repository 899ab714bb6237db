# What to build, and the compiler's settings. Nothing here reaches a project that includes this one.

include(CMakeDependentOption)
option(ZRUN_UPLOADER_ONLY "Build only zupload and zrun::hub, which need no MPI, CUDA or oneDNN" OFF)
cmake_dependent_option(ZRUN_WITH_MPI "Run on several ranks through MPI" ON "NOT ZRUN_UPLOADER_ONLY" OFF)
option(ZRUN_BUILD_PROGRAMS "Build zrun, zupload and zckpt" ${PROJECT_IS_TOP_LEVEL})
cmake_dependent_option(ZRUN_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL}
  "ZRUN_BUILD_PROGRAMS;NOT ZRUN_UPLOADER_ONLY" OFF)
cmake_dependent_option(ZRUN_BUILD_EXAMPLES "Build the examples" ${ZRUN_BUILD_TESTS} "NOT ZRUN_UPLOADER_ONLY" OFF)
cmake_dependent_option(ZRUN_WITH_PYTHON "Build the Python package" OFF "NOT ZRUN_UPLOADER_ONLY" OFF)
option(ZRUN_INSTALL "Generate the rules that install zrun" ${PROJECT_IS_TOP_LEVEL})
option(ZRUN_UNITY_BUILD "Compile about ten files at a time, which makes a full build faster" OFF)
option(ZRUN_WARNINGS_AS_ERRORS "Fail the build on a compiler warning" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
# The programs, the shared libraries and the Python module are made of the same objects. -fPIC is a plain flag, because
# CMake's own property would compile programs with -fPIE, and they could not share the precompiled headers.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fPIC;-fno-semantic-interposition>"
                    $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fPIC>)
# Highway's code does not compile without optimisation, and a precompiled header serves one level only.
add_compile_options($<$<AND:$<CONFIG:Debug>,$<COMPILE_LANGUAGE:CXX>>:-O1>)

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  return()
endif()

# zrun is optimised even if the enclosing project has no build type, and that project's -ffast-math does not apply to it.
add_compile_options("$<$<CONFIG:>:-O3;-DNDEBUG>" $<$<COMPILE_LANGUAGE:CXX>:-fno-fast-math>)
set(CMAKE_CXX_VISIBILITY_PRESET default)
set(CMAKE_POSITION_INDEPENDENT_CODE OFF)
set(CMAKE_UNITY_BUILD OFF)
if(NOT ZRUN_INSTALL AND NOT ZRUN_BUILD_PROGRAMS)
  set_property(DIRECTORY PROPERTY EXCLUDE_FROM_ALL ON)  # So only the library that it links is built.
endif()
