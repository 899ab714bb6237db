# Kernels are built for AVX-512, AVX2 and the baseline (NEON on Arm). The other targets would only add build time.
set(zrun_simd_definitions
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE)")

function(zrun_set_compile_options target)
  # Contraction is off so that a loop's vector body and its scalar tail round alike.
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off -fno-math-errno)
  set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ${ZRUN_WARNINGS_AS_ERRORS})
endfunction()

# Declares the library zrun_NAME. USES lists the other folders that it may include.
function(zrun_add_folder name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES;PUBLIC;PRIVATE")
  list(TRANSFORM arg_USES PREPEND zrun_)
  add_library(zrun_${name} STATIC ${arg_SOURCES})
  target_include_directories(zrun_${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(zrun_${name} PUBLIC ${arg_USES} ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
  zrun_set_compile_options(zrun_${name})
endfunction()
