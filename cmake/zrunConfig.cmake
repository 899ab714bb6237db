# find_package(zrun) gives zrun::hub, and zrun::zrun unless only the uploader was built.
include(${CMAKE_CURRENT_LIST_DIR}/zrunTargets.cmake)

foreach(zrun_component IN LISTS zrun_FIND_COMPONENTS)
  if(TARGET zrun::${zrun_component})
    set(zrun_${zrun_component}_FOUND TRUE)
  elseif(zrun_FIND_REQUIRED_${zrun_component})
    set(zrun_FOUND FALSE)
    set(zrun_NOT_FOUND_MESSAGE "This installation has no zrun::${zrun_component}")
  endif()
endforeach()

# The archive brings a newer C++ runtime, which a program finds beside these libraries when it runs. The linker would
# look for their needs in its compiler's own.
if(EXISTS ${CMAKE_CURRENT_LIST_DIR}/../../libstdc++.so.6)
  foreach(zrun_component hub zrun)
    if(TARGET zrun::${zrun_component})
      set_property(TARGET zrun::${zrun_component} PROPERTY INTERFACE_LINK_OPTIONS LINKER:--allow-shlib-undefined)
    endif()
  endforeach()
endif()
unset(zrun_component)
