add_executable(zrun console.cpp zrun_arguments.cpp zrun_main.cpp)
target_link_libraries(zrun PRIVATE zrun_runtime CLI11::CLI11)
zrun_set_compile_options(zrun)
set_target_properties(zrun PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS zrun)

add_custom_target(programs DEPENDS zrun)
