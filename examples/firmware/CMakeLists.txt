# Keyword spotting on a Cortex-M. ./run builds this and starts it under QEMU.
cmake_minimum_required(VERSION 3.20)

set(MODEL "" CACHE FILEPATH "The network, as .onnx or .tflite: 1x49x10x1 features to 12 scores")
set(CORE cortex-m4 CACHE STRING "cortex-m4, cortex-m7 or cortex-m55")
if(NOT EXISTS "${MODEL}")
  message(FATAL_ERROR "Give the network's file with -DMODEL=. docs/targets.md says which one.")
endif()

set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_C_COMPILER arm-none-eabi-gcc)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
project(keywords C)

find_package(Tensorkiln REQUIRED)
execute_process(
  COMMAND python3 "${PROJECT_SOURCE_DIR}/front_end.py" "${PROJECT_BINARY_DIR}/front_end.onnx"
  COMMAND_ERROR_IS_FATAL ANY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS front_end.py)
tensorkiln_add_model(front_end "${PROJECT_BINARY_DIR}/front_end.onnx" --target ${CORE})
tensorkiln_add_model(kws "${MODEL}" --target ${CORE})

# The manifest has the core's flags, and the names that the header's macros are made of.
file(READ "${PROJECT_BINARY_DIR}/tensorkiln/kws/c/kws.json" manifest)
string(JSON flags GET "${manifest}" cflags)
string(REGEX MATCHALL "-[^\"]+" flags "${flags}")
string(JSON input GET "${manifest}" inputs 0 c_name)
string(JSON input_type GET "${manifest}" inputs 0 dtype)
string(JSON output GET "${manifest}" outputs 0 c_name)
string(JSON output_type GET "${manifest}" outputs 0 dtype)
string(TOUPPER "INPUT=KWS_${input};OUTPUT=KWS_${output}" names)
if(input_type MATCHES int8)
  list(APPEND names INPUT_IS_QUANTIZED)
endif()

if(CORE STREQUAL cortex-m55)
  set(machine mps3-an547)
elseif(CORE STREQUAL cortex-m7)
  set(machine mps2-an500)
else()
  set(machine mps2-an386)
endif()

add_executable(keywords main.c board.c startup.c)
set_target_properties(keywords PROPERTIES SUFFIX .elf LINK_DEPENDS "${PROJECT_SOURCE_DIR}/board.ld")
target_compile_definitions(keywords PRIVATE
  ${names} INPUT_TYPE=${input_type}_t OUTPUT_TYPE=${output_type}_t)
target_compile_options(keywords PRIVATE ${flags} -O2 -Wall -Wextra)
target_link_options(keywords PRIVATE
  ${flags} -nostartfiles -T "${PROJECT_SOURCE_DIR}/board.ld" -Wl,--gc-sections,--print-memory-usage)
target_link_libraries(keywords PRIVATE front_end kws)

set(SOUND "" CACHE FILEPATH "What the emulated board hears: a WAV file of 16-bit samples at 16 kHz")
string(REPLACE "," ",," sound "${SOUND}")
add_custom_target(emulate
  COMMAND qemu-system-arm -machine ${machine} -display none -serial none -monitor none -nic none
          -semihosting-config "enable=on,target=native,arg=${sound}" -kernel $<TARGET_FILE:keywords>
  VERBATIM)
