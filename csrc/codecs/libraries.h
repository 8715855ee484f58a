// The few functions of zstd and LZ4 that h5fast calls. The blosc2 wheel holds both libraries but
// not their headers; these functions are part of their stable interfaces. Each declaration must
// match the library's own, since nothing checks it.
#pragma once

#include "base/bytes.h"

#ifdef H5FAST_SYSTEM_LIBRARIES
#include <lz4.h>
#include <zstd.h>
#else
extern "C" {
struct ZSTD_DCtx;
ZSTD_DCtx* ZSTD_createDCtx();
size_t ZSTD_freeDCtx(ZSTD_DCtx*);
size_t ZSTD_decompressDCtx(ZSTD_DCtx*, void* out, size_t room, const void* in, size_t size);
size_t ZSTD_compress(void* out, size_t room, const void* in, size_t size, int level);
size_t ZSTD_compressBound(size_t size);
unsigned long long ZSTD_getFrameContentSize(const void* in, size_t size);
unsigned ZSTD_isError(size_t result);
const char* ZSTD_getErrorName(size_t result);

int LZ4_decompress_safe(const char* in, char* out, int size, int room);
int LZ4_compress_default(const char* in, char* out, int size, int room);
}
#endif

namespace h5fast {

// The most bytes that one stored byte can stand for.
constexpr size_t kLz4Expansion = 255;
constexpr size_t kZstdExpansion = 32 * kKiB;

// Each fills `out` exactly, or calls `corrupt`.
void decode_lz4_block(Bytes in, MutableBytes out);
void decode_zstd_frame(Bytes in, MutableBytes out);

}  // namespace h5fast
