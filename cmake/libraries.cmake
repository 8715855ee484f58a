# Defines the target h5fast_libraries: libdeflate, C-Blosc2, zstd and LZ4.
add_library(h5fast_libraries INTERFACE)

if(H5FAST_SYSTEM_LIBRARIES)
  foreach(library IN ITEMS "deflate;libdeflate.h" "blosc2;blosc2.h" "zstd;zstd.h" "lz4;lz4.h")
    list(GET library 0 name)
    list(GET library 1 header)
    find_library(${name}_LIBRARY ${name} REQUIRED)
    find_path(${name}_INCLUDE_DIR ${header} REQUIRED)
    target_link_libraries(h5fast_libraries INTERFACE ${${name}_LIBRARY})
    target_include_directories(h5fast_libraries SYSTEM INTERFACE ${${name}_INCLUDE_DIR})
  endforeach()
  target_compile_definitions(h5fast_libraries INTERFACE H5FAST_SYSTEM_LIBRARIES)
  return()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/deflate.cmake)

# The blosc2 wheel holds a static C-Blosc2, with zstd and LZ4 inside it.
if(NOT BLOSC2_PACKAGE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.metadata as m; print(m.distribution('blosc2').locate_file('blosc2'))"
    OUTPUT_VARIABLE BLOSC2_PACKAGE OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
find_file(BLOSC2_ARCHIVE libblosc2.a PATHS ${BLOSC2_PACKAGE}/lib ${BLOSC2_PACKAGE}/lib64
          NO_DEFAULT_PATH NO_CACHE REQUIRED)

target_include_directories(h5fast_libraries SYSTEM INTERFACE ${BLOSC2_PACKAGE}/include)
target_link_libraries(h5fast_libraries INTERFACE
  libdeflate_static ${BLOSC2_ARCHIVE} ${CMAKE_DL_LIBS})
