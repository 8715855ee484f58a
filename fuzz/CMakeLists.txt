add_executable(stress stress.cpp)
target_link_libraries(stress PRIVATE h5fast_engine)

# Without libFuzzer, as with GCC or for another CPU, the same targets replay a folder of inputs.
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND H5FAST_SANITIZE MATCHES "address")
  target_compile_options(h5fast_engine PRIVATE -fsanitize=fuzzer-no-link)
  add_library(driver INTERFACE)
  target_link_options(driver INTERFACE -fsanitize=fuzzer)
else()
  add_library(driver OBJECT replay.cpp)
  target_link_libraries(driver PRIVATE h5fast_engine)
endif()

add_custom_target(fuzzers)
foreach(name IN ITEMS deflate lzf framing blosc pipeline selection heap)
  add_executable(fuzz_${name} ${name}.cpp)
  target_link_libraries(fuzz_${name} PRIVATE h5fast_engine driver)
  add_dependencies(fuzzers fuzz_${name})
endforeach()
