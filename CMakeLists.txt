cmake_minimum_required(VERSION 4.5)
project(h5fast LANGUAGES C CXX)

option(H5FAST_SYSTEM_LIBRARIES "Link the system's libdeflate, C-Blosc2, zstd and LZ4" OFF)
option(H5FAST_EXTENSION "Build the Python extension" ON)
option(H5FAST_FUZZ "Build the programs in fuzz/" OFF)
set(H5FAST_SANITIZE "" CACHE STRING "What -fsanitize= is given, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

if(H5FAST_EXTENSION)
  find_package(Python 3.14 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python 3.14 REQUIRED COMPONENTS Interpreter)
endif()
find_package(Threads REQUIRED)

include(cmake/system.cmake)
include(cmake/libraries.cmake)

if(H5FAST_SANITIZE)
  add_compile_options(-fsanitize=${H5FAST_SANITIZE} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${H5FAST_SANITIZE})
endif()

# The engine knows nothing of Python, so that fuzzers and sanitizers can link it alone.
file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER engine_sources EXCLUDE REGEX "/csrc/python/[^/]*$")
add_library(h5fast_engine STATIC ${engine_sources})
target_include_directories(h5fast_engine PUBLIC csrc)
target_compile_options(h5fast_engine PRIVATE -Wall -Wextra)
target_link_libraries(h5fast_engine PUBLIC h5fast_libraries Threads::Threads)

if(H5FAST_EXTENSION)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
  pybind11_add_module(_core NO_EXTRAS ${binding_sources})
  target_link_libraries(_core PRIVATE h5fast_engine)
  target_link_options(_core PRIVATE ${extension_link_options})
  install(TARGETS _core LIBRARY DESTINATION h5fast)
endif()

if(SKBUILD)
  include(cmake/licenses.cmake)
endif()

if(H5FAST_FUZZ)
  add_subdirectory(fuzz)
endif()
