# ctest includes this file when it starts, so a new tag runs without a new configuration.

# Adds the test FOLDER/TAG for each tag in the program, except the tags in ARGN. A case with several tags runs once, under
# the first in alphabetical order, and cases without a tag run as FOLDER/untagged. Hidden cases are left out.
function(zrun_add_test_per_tag program folder label)
  execute_process(COMMAND ${program} --list-tests --reporter xml OUTPUT_VARIABLE listing RESULT_VARIABLE status)
  string(REGEX MATCHALL "<Tags/>|<Tags>[^<]*" cases "${listing}")
  if(NOT status EQUAL 0 OR NOT cases)
    # A test that fails, because an error here would also stop the tests that do not need this program.
    add_test(${folder}/not_listed sh -c "echo 'cannot list the tests of ${program}: ${status}' && false")
    set_tests_properties(${folder}/not_listed PROPERTIES LABELS ${label})
    return()
  endif()

  set(tags "")
  foreach(case IN LISTS cases)
    if(case MATCHES "\\[([^]!][^]]*)\\]")  # Tags such as [!mayfail] are instructions to Catch2.
      list(APPEND tags "${CMAKE_MATCH_1}")
    else()
      set(has_untagged TRUE)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES tags)
  list(SORT tags CASE INSENSITIVE)

  set(earlier_tags "")
  foreach(tag IN LISTS tags)
    list(FIND ARGN "${tag}" excluded)
    if(excluded EQUAL -1)
      add_test("${folder}/${tag}" ${program} "[${tag}]${earlier_tags}")
      set_tests_properties("${folder}/${tag}" PROPERTIES LABELS ${label} TIMEOUT 900)
    endif()
    string(APPEND earlier_tags "~[${tag}]")
  endforeach()
  if(has_untagged)
    add_test(${folder}/untagged ${program} "${earlier_tags}~[.]")
    set_tests_properties(${folder}/untagged PROPERTIES LABELS ${label} TIMEOUT 900)
  endif()
endfunction()
