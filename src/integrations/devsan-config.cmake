# What find_package(devsan) reads. It lies in share/cmake/devsan of a prefix that has bin/devsan.
#
#   devsan::devsan    libdevsan.so and its headers: a program that links it is always checked
#   devsan::headers   the headers alone, whose calls do nothing unless the program is run by devsan
#   devsan::command   the devsan command
#   DEVSAN_FLAGS      a cache variable: flags of `devsan run` for every test
#   DEVSAN_RUN        those flags as a command line, to put before a program
#   devsan_check_tests(<target>... [FLAGS <flag>...])

cmake_policy(PUSH)
cmake_policy(VERSION 3.15...3.28)

set(DEVSAN_FLAGS "" CACHE STRING "Flags of 'devsan run' for every test, such as --simulate ze")

function(_devsan_import)
  get_filename_component(command "${CMAKE_CURRENT_LIST_DIR}/../../../bin/devsan" REALPATH)
  separate_arguments(flags UNIX_COMMAND "${DEVSAN_FLAGS}")
  set(DEVSAN_RUN "${command}" run ${flags} -- PARENT_SCOPE)
  if(TARGET devsan::command)
    return()
  endif()

  # The command carries the library and the headers, and unpacks them when it is asked for them.
  execute_process(COMMAND "${command}" config --cflags OUTPUT_QUIET ERROR_VARIABLE why RESULT_VARIABLE failed)
  if(failed)
    set(devsan_FOUND FALSE PARENT_SCOPE)
    set(devsan_NOT_FOUND_MESSAGE "${command} failed (${failed}): ${why}" PARENT_SCOPE)
    return()
  endif()
  execute_process(COMMAND "${command}" lib-path OUTPUT_VARIABLE library OUTPUT_STRIP_TRAILING_WHITESPACE)
  get_filename_component(folder "${library}" DIRECTORY)
  # A new devsan has its library somewhere else.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${command}")

  add_executable(devsan::command IMPORTED)
  set_property(TARGET devsan::command PROPERTY IMPORTED_LOCATION "${command}")

  add_library(devsan::headers INTERFACE IMPORTED)
  set_property(TARGET devsan::headers PROPERTY INTERFACE_INCLUDE_DIRECTORIES "${folder}/include")

  # The linker could else drop the GPU's runtime, many of whose functions the library defines too.
  add_library(devsan::devsan SHARED IMPORTED)
  set_target_properties(devsan::devsan PROPERTIES
    IMPORTED_LOCATION "${library}"
    IMPORTED_SONAME libdevsan.so
    INTERFACE_LINK_LIBRARIES devsan::headers
    INTERFACE_LINK_OPTIONS LINKER:--no-as-needed)
endfunction()

_devsan_import()

# Has add_test(NAME ...) and gtest_discover_tests start these executables through `devsan run`.
# Call it before them.
function(devsan_check_tests)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "" FLAGS)
  if(NOT arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "devsan_check_tests needs the executable targets to check")
  endif()
  get_property(command TARGET devsan::command PROPERTY IMPORTED_LOCATION)
  separate_arguments(flags UNIX_COMMAND "${DEVSAN_FLAGS}")
  set(property TEST_LAUNCHER)
  if(CMAKE_VERSION VERSION_LESS 3.29)
    set(property CROSSCOMPILING_EMULATOR)
  endif()
  set_property(TARGET ${arg_UNPARSED_ARGUMENTS} PROPERTY ${property} "${command}" run ${flags} ${arg_FLAGS} --)
endfunction()

cmake_policy(POP)
