# The compiler's and linker's flags that differ by platform.
option(H5FAST_PORTABLE "Take the portable branches of csrc/base/system.cpp on Linux too" OFF)
if(H5FAST_PORTABLE)
  add_compile_definitions(H5FAST_PORTABLE)
endif()

# Since a microcode fix, Skylake-era cores do not cache a decoded jump that meets a 32-byte boundary.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-Wa,-mbranches-within-32B-boundaries H5FAST_ALIGNS_BRANCHES)
if(H5FAST_ALIGNS_BRANCHES)
  add_compile_options(-Wa,-mbranches-within-32B-boundaries)
endif()

# Nothing that the extension links may clash with the copies in hdf5plugin or PyTables. On macOS it
# cannot, since the linker binds each symbol to the library that it came from.
if(APPLE)
  set(extension_link_options LINKER:-dead_strip)
else()
  set(extension_link_options LINKER:--exclude-libs,ALL LINKER:--gc-sections)
endif()
