// Filter 32001: one Blosc chunk.
#include "codecs/blosc.h"

#include <blosc2.h>
#include <blosc2/filters-registry.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/errors.h"
#include "base/per_thread.h"
#include "base/pool.h"
#include "codecs/codec.h"
#include "codecs/libraries.h"

namespace h5fast {
namespace {

[[maybe_unused]] const bool kInitialised = (blosc2_init(), true);

// The library must start no threads: they would not survive a fork. But BLOSC_NTHREADS overrides
// what a context asks for, so then its shares of the work are run one after another.
blosc2_context* create_context() {
  if (std::getenv("BLOSC_NTHREADS")) {
    blosc2_set_threads_callback(
        [](void*, void (*work)(void*), int count, size_t size, void* shares) {
          for (int i = 0; i < count; ++i) work(static_cast<char*>(shares) + i * size);
        },
        nullptr);
  }
  blosc2_dparams parameters = BLOSC2_DPARAMS_DEFAULTS;
  parameters.nthreads = 1;
  return blosc2_create_dctx(parameters);
}

constexpr uint8_t kUnsplit = 0x10;

struct Header {
  int32_t decoded = 0, stored = 0, block = 0;
  int32_t length = BLOSC_MIN_HEADER_LENGTH;
  bool raw = false;
  bool special = false;     // one value throughout
  bool independent = true;  // whether any block can be decoded without the others
  bool lacks_unsplit_flag = false;
  std::array<uint8_t, BLOSC_EXTENDED_HEADER_LENGTH> settings = {};  // all but the sizes
};

// The library trusts Blosc2's longer header further than a damaged file allows.
void check_extension(const uint8_t* bytes, Header& header) {
  const uint8_t flags = bytes[BLOSC2_CHUNK_BLOSC2_FLAGS];
  const int special = flags >> 4 & BLOSC2_SPECIAL_MASK;
  if (special == BLOSC2_SPECIAL_UNINIT) corrupt("the Blosc chunk is marked as never written");
  constexpr uint8_t kLazy = 0x08;  // its blocks are in a file that the library has open
  if (flags & (kLazy | BLOSC2_INSTR_CODEC) || bytes[BLOSC2_CHUNK_BLOSC2_FLAGS - 1]) {
    corrupt("the Blosc header has flags that no HDF5 filter writes");
  }
  header.length = BLOSC_EXTENDED_HEADER_LENGTH;
  header.special = special != BLOSC2_NO_SPECIAL;
  header.raw &= !header.special;
  header.independent = false;  // under the delta filter each block depends on the first
  const int slots =
      BLOSC2_MAX_FILTERS - (bytes[BLOSC2_CHUNK_VERSION] == BLOSC2_VERSION_FORMAT_ALPHA);
  for (int i = 0; i < slots; ++i) {
    // These two follow a pointer to an array, which a lone chunk lacks.
    const uint8_t filter = bytes[BLOSC2_CHUNK_FILTER_CODES + i];
    if (filter == BLOSC_FILTER_NDCELL || filter == BLOSC_FILTER_NDMEAN) {
      corrupt("the Blosc chunk names a filter that its frame does not");
    }
  }
}

Header header_of(Bytes chunk) {
  // The library reads the long header of a chunk that claims one, whatever the chunk's size.
  uint8_t bytes[BLOSC_EXTENDED_HEADER_LENGTH] = {};
  std::copy_n(chunk.begin(), std::min(chunk.size(), sizeof bytes), bytes);
  Header header;
  if (chunk.size() < BLOSC_MIN_HEADER_LENGTH ||
      blosc2_cbuffer_sizes(bytes, &header.decoded, &header.stored, &header.block) < 0 ||
      header.decoded < 0 || header.stored < 0 || header.block <= 0 ||
      static_cast<size_t>(header.stored) > chunk.size()) {
    corrupt("the Blosc header is damaged");
  }
  const uint8_t flags = bytes[BLOSC2_CHUNK_FLAGS];
  // To find a plugin, the library would start a Python process.
  if (flags >> 5 > BLOSC_ZSTD_FORMAT) {
    corrupt("the Blosc chunk names a plugin compressor that its frame does not");
  }
  // The library sets aside several blocks.
  if (header.block > std::max(header.decoded, 1 << 20)) corrupt("the Blosc block size is damaged");
  header.raw = flags & BLOSC_MEMCPYED;
  if (flags & BLOSC_DOSHUFFLE && flags & BLOSC_DOBITSHUFFLE) {
    check_extension(bytes, header);
  } else if (bytes[BLOSC2_CHUNK_VERSION] != BLOSC1_VERSION_FORMAT || flags & BLOSC_DODELTA ||
             (!header.raw && bytes[BLOSC2_CHUNK_VERSIONLZ] != 1)) {
    corrupt("the Blosc header is of no known version");
  } else if (__builtin_bswap32(load_big_endian(bytes + BLOSC2_CHUNK_BLOCKSIZE, 4)) >
             static_cast<uint32_t>(header.decoded)) {
    corrupt("the Blosc block size is damaged");  // C-Blosc refuses it, and C-Blosc2 cuts it
  }
  // Blosc 1 never splits wide elements or short blocks into streams. Its old releases had no flag
  // to say so, and C-Blosc2 goes by the flag alone.
  const int element = std::max<int>(bytes[BLOSC2_CHUNK_TYPESIZE], 1);
  header.lacks_unsplit_flag = bytes[BLOSC2_CHUNK_VERSION] <= BLOSC1_VERSION_FORMAT &&
                              !(flags & kUnsplit) && (element > 16 || header.block / element < 128);
  // After the header come the raw bytes, or four bytes for the place of each block.
  const int64_t body = header.stored - header.length;
  const int64_t places = header.special ? 0 : 4 * ceil_div(header.decoded, header.block);
  if (header.raw ? body != header.decoded : body < places) {
    corrupt("the Blosc header is damaged");
  }
  std::copy_n(bytes, header.length, header.settings.begin());
  std::fill(&header.settings[BLOSC2_CHUNK_NBYTES], &header.settings[BLOSC_MIN_HEADER_LENGTH], 0);
  return header;
}

// A context keeps some settings of its last chunk, and applies them to one whose header lacks them.
// So it is used again only for the same settings, and only after a success.
struct Context {
  std::unique_ptr<blosc2_context, FreedBy<blosc2_free_ctx>> state;
  decltype(Header::settings) settings = {};

  blosc2_context* ready_for(const Header& header) {
    if (!state || settings != header.settings) state.reset(create_context());
    if (!state) throw std::bad_alloc();
    settings = header.settings;
    return state.get();
  }
};
PerThread<Context> contexts;

size_t most_in_chunk(Parameters, Bytes in) {
  return std::min(blosc_chunk_size(in), in.size() * kZstdExpansion);
}

Bytes decode_blosc(Parameters, Bytes in, MutableBytes out) {
  const size_t size = blosc_chunk_size(in);
  if (size > out.size()) corrupt("the Blosc chunk holds too much");
  decode_blosc_chunk(in, out.first(size));
  return out.first(size);
}

}  // namespace

bool names_blosc_plugin(Bytes codes) {
  const auto is_plugin = [](uint8_t filter) {
    return filter > BLOSC2_DEFINED_FILTERS_STOP && filter != BLOSC_FILTER_BYTEDELTA_BUGGY &&
           filter != BLOSC_FILTER_BYTEDELTA && filter != BLOSC_FILTER_INT_TRUNC;
  };
  return std::ranges::any_of(codes.first(BLOSC2_MAX_FILTERS), is_plugin) ||
         codes[BLOSC2_MAX_FILTERS] > BLOSC2_DEFINED_CODECS_STOP;
}

size_t blosc_chunk_size(Bytes chunk) { return header_of(chunk).decoded; }

void decode_blosc_chunk(Bytes chunk, MutableBytes out) {
  const Header header = header_of(chunk);
  if (header.decoded != std::ssize(out)) corrupt("the Blosc chunk has a wrong size");
  if (header.raw) {
    std::copy_n(chunk.begin() + header.length, out.size(), out.begin());
    return;
  }
  std::vector<uint8_t> mended;
  if (header.lacks_unsplit_flag) {
    mended.assign(chunk.begin(), chunk.begin() + header.stored);
    mended[BLOSC2_CHUNK_FLAGS] |= kUnsplit;
    chunk = mended;
  }
  const int blocks = static_cast<int>(ceil_div(header.decoded, header.block));
  spread(header.independent ? blocks : 1, out.size(), [&](int64_t first, int64_t last) {
    blosc2_context* const context = contexts.get().ready_for(header);
    if (header.independent && last - first < blocks) {
      const auto skipped = std::make_unique<bool[]>(blocks);
      for (int i = 0; i < blocks; ++i) skipped[i] = i < first || i >= last;
      if (blosc2_set_maskout(context, skipped.get(), blocks) < 0) throw std::bad_alloc();
    }
    const int size =
        blosc2_decompress_ctx(context, chunk.data(), header.stored, out.data(), header.decoded);
    if (size != header.decoded) {
      contexts.get().state.reset();
      if (size == BLOSC2_ERROR_MEMORY_ALLOC) throw std::bad_alloc();
      corrupt("the Blosc chunk is damaged");
    }
  });
}

const Codec kBlosc{32001, "blosc", most_in_chunk, decode_blosc};

}  // namespace h5fast
