# find_package(Tensorkiln) defines
#
#   tensorkiln_add_model(<name> <model> [<option of `tensorkiln compile`>...] [DEPENDS <file>...])
#   tensorkiln_add_model(<name> <entry>=<model>... [<option>...] [DEPENDS <file>...])
#
# which makes the static library <name>, and compiles the model again whenever it changes.
#
# The model is compiled while CMake configures, because it decides which C files there are and
# which flags they need. Its files are dependencies of that step, so a plain build notices them.

if(CMAKE_VERSION VERSION_LESS 3.19)
  set(Tensorkiln_FOUND FALSE)
  set(Tensorkiln_NOT_FOUND_MESSAGE "Tensorkiln needs CMake 3.19 or newer.")
  return()
endif()
cmake_policy(VERSION 3.19...3.25)

# This file is in the Python package, and a copy is in share/cmake. Either way, the command of the
# same installation is in a bin or Scripts folder a few levels up.
set(_tensorkiln_hints "")
foreach(_tensorkiln_up IN ITEMS ../../.. ../../../.. ../../../../..)
  list(APPEND _tensorkiln_hints
    "${CMAKE_CURRENT_LIST_DIR}/${_tensorkiln_up}/bin"
    "${CMAKE_CURRENT_LIST_DIR}/${_tensorkiln_up}/Scripts")
endforeach()
find_program(Tensorkiln_EXECUTABLE tensorkiln
  HINTS ${_tensorkiln_hints} NO_CMAKE_FIND_ROOT_PATH DOC "The command tensorkiln")
unset(_tensorkiln_hints)
if(NOT Tensorkiln_EXECUTABLE)
  set(Tensorkiln_FOUND FALSE)
  set(Tensorkiln_NOT_FOUND_MESSAGE
    "The command tensorkiln was not found. Put it on the PATH, or set Tensorkiln_EXECUTABLE.")
  return()
endif()

enable_language(C)

# A hash of the command line, of Tensorkiln's installation, and of the files that the model needs.
function(_tensorkiln_fingerprint result command files)
  file(TIMESTAMP "${Tensorkiln_EXECUTABLE}" text UTC)
  foreach(file IN LISTS files)
    set(hash "missing")
    if(EXISTS "${file}" AND NOT IS_DIRECTORY "${file}")
      file(SHA256 "${file}" hash)
    endif()
    string(APPEND text " ${hash}")
  endforeach()
  string(SHA256 hash "${command} ${text}")
  set(${result} "${hash}" PARENT_SCOPE)
endfunction()

# The files that `tensorkiln compile --json` says it read.
function(_tensorkiln_sources result document)
  set(files "")
  string(JSON sources ERROR_VARIABLE unreadable GET "${document}" read_from)
  if(NOT unreadable)
    string(JSON count LENGTH "${sources}")
    math(EXPR last "${count} - 1")
    foreach(position RANGE ${last})
      string(JSON file GET "${sources}" ${position})
      list(APPEND files "${file}")
    endforeach()
  endif()
  set(${result} "${files}" PARENT_SCOPE)
endfunction()

function(tensorkiln_add_model name model)
  cmake_parse_arguments(PARSE_ARGV 2 given "" "" DEPENDS)
  set(options ${given_UNPARSED_ARGUMENTS})
  if(CMAKE_CROSSCOMPILING AND NOT options MATCHES "(^|;)--target(;|=)")
    message(STATUS "${name} gets the target portable. Add --target for faster code.")
    list(APPEND options --target portable)
  endif()
  set(depends "")
  foreach(file IN LISTS given_DEPENDS)
    get_filename_component(file "${file}" ABSOLUTE)
    list(APPEND depends "${file}")
  endforeach()

  set(home "${CMAKE_CURRENT_BINARY_DIR}/tensorkiln/${name}")
  set(command
    "${Tensorkiln_EXECUTABLE}" compile "${model}" -o "${home}/c" --name "${name}" --json ${options})
  set(document "")
  set(before "")
  if(EXISTS "${home}/fingerprint" AND EXISTS "${home}/result.json" AND EXISTS "${home}/c/${name}.h")
    file(READ "${home}/fingerprint" before)
    file(READ "${home}/result.json" document)
  endif()
  _tensorkiln_sources(sources "${document}")
  _tensorkiln_fingerprint(now "${command}" "${sources};${depends}")

  if(NOT now STREQUAL before)
    message(STATUS "Compiling the model ${model}")
    file(REMOVE "${home}/fingerprint")
    execute_process(COMMAND ${command}
      WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}" OUTPUT_VARIABLE document RESULT_VARIABLE status)
    if(NOT status EQUAL 0)
      message(FATAL_ERROR "Tensorkiln could not compile ${model} (status: ${status}). See above.")
    endif()
    _tensorkiln_sources(sources "${document}")
    _tensorkiln_fingerprint(now "${command}" "${sources};${depends}")
    file(WRITE "${home}/result.json" "${document}")
    file(WRITE "${home}/fingerprint" "${now}")
  endif()

  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
    ${sources} ${depends} "${Tensorkiln_EXECUTABLE}")
  add_subdirectory("${home}/c" "${home}/build")
endfunction()
