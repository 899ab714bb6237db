# Each floor uses only the floors before it.
foreach(floor config session train api)
  add_subdirectory(${floor})
endforeach()
