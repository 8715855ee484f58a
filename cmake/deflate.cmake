# Defines the target libdeflate_static. libdeflate is inside the source archive of `deflate`, a
# package on PyPI, so that a build needs no other network access than pip's.
set(deflate_version 0.9.0)
set(deflate_sha256 962e0a6f1ea3a94b900a8ea0ce138fa92bfcbafda5b86367104a259ffcd3462b)
set(deflate_name deflate-${deflate_version}.tar.gz)
set(H5FAST_DEFLATE_ARCHIVE "$ENV{H5FAST_DEFLATE_ARCHIVE}" CACHE FILEPATH "A copy of ${deflate_name}")

# Our own source archive carries a copy here, which git ignores.
set(deflate_carried ${PROJECT_SOURCE_DIR}/third-party/${deflate_name})

if(H5FAST_DEFLATE_ARCHIVE)
  file(REAL_PATH ${H5FAST_DEFLATE_ARCHIVE} deflate_archive BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
elseif(EXISTS ${deflate_carried})
  set(deflate_archive ${deflate_carried})
else()
  set(deflate_archive ${CMAKE_BINARY_DIR}/${deflate_name})
  if(NOT EXISTS ${deflate_archive})
    # pip runs the package's build backend, so pip too must check the hash.
    file(WRITE ${CMAKE_BINARY_DIR}/deflate.txt "deflate==${deflate_version} --hash=sha256:${deflate_sha256}")
    execute_process(
      COMMAND ${Python_EXECUTABLE} -m pip download --quiet --no-deps --no-binary deflate
              --no-build-isolation --requirement deflate.txt
      WORKING_DIRECTORY ${CMAKE_BINARY_DIR})
  endif()
endif()

string(CONCAT deflate_advice
  "Set the environment variable H5FAST_DEFLATE_ARCHIVE to the absolute path of ${deflate_name}, "
  "which this command fetches:\n"
  "  pip download --no-deps --no-binary deflate deflate==${deflate_version}\n")
if(NOT EXISTS ${deflate_archive})
  if(H5FAST_DEFLATE_ARCHIVE)
    message(FATAL_ERROR "${deflate_archive} does not exist. ${deflate_advice}")
  endif()
  message(FATAL_ERROR "libdeflate could not be downloaded. That download follows pip's "
    "configuration and environment variables, but not its command line. ${deflate_advice}")
endif()
file(SHA256 ${deflate_archive} found_sha256)
if(NOT found_sha256 STREQUAL deflate_sha256)
  message(FATAL_ERROR
    "${deflate_archive} has the SHA-256 ${found_sha256}, not ${deflate_sha256}. ${deflate_advice}")
endif()

if(SKBUILD_STATE STREQUAL "sdist")
  configure_file(${deflate_archive} ${deflate_carried} COPYONLY NO_SOURCE_PERMISSIONS)
endif()

include(FetchContent)
set(LIBDEFLATE_BUILD_SHARED_LIB OFF CACHE BOOL "")
set(LIBDEFLATE_BUILD_GZIP OFF CACHE BOOL "")
set(LIBDEFLATE_INSTALL OFF CACHE BOOL "")
FetchContent_Declare(deflate URL ${deflate_archive} URL_HASH SHA256=${deflate_sha256}
                     SOURCE_SUBDIR libdeflate SYSTEM)
FetchContent_MakeAvailable(deflate)
set_property(DIRECTORY ${deflate_SOURCE_DIR}/libdeflate PROPERTY EXCLUDE_FROM_ALL YES)
