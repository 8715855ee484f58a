# Puts the licences of all that is compiled into the extension into the wheel.
set(licenses ${SKBUILD_METADATA_DIR}/licenses/third-party)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.metadata as m
print(*(file.locate() for file in m.files('pybind11') if file.name == 'LICENSE'))"
  OUTPUT_VARIABLE pybind11_license OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
# A distribution's own pybind11 may be headers alone, with its licence kept elsewhere.
if(pybind11_license OR NOT H5FAST_SYSTEM_LIBRARIES)
  install(FILES "${pybind11_license}" DESTINATION ${licenses} RENAME pybind11.txt)
endif()

if(NOT H5FAST_SYSTEM_LIBRARIES)
  install(FILES ${deflate_SOURCE_DIR}/libdeflate/COPYING DESTINATION ${licenses} RENAME libdeflate.txt)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/licenses/ DESTINATION ${licenses} FILES_MATCHING PATTERN *.txt)
endif()
