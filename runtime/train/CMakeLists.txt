file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)

# The programs contain the trackers' Python helper, so that an installed zrun needs no file beside it.
set(helper ${CMAKE_CURRENT_SOURCE_DIR}/reporting/tracker_helper.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${helper})
file(READ ${helper} helper_text)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/tracker_helper.cpp @ONLY CONTENT [[
namespace zrun {
const char* tracker_helper_source() { return R"python(@helper_text@)python"; }
}  // namespace zrun
]])
list(APPEND sources ${PROJECT_BINARY_DIR}/generated/tracker_helper.cpp)

zrun_add_folder(train
  SOURCES ${sources}
  USES core proto compute comm sharding model data checkpoint hub_upload config session
  PRIVATE Boost::headers)
zrun_compile_in_groups(zrun_train FOLDERS . evaluation publishing reporting setup)
