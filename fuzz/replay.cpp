// Runs a target on each file of a folder, where there is no libFuzzer.
#include <filesystem>
#include <fstream>
#include <iterator>
#include <vector>

#include "harness.h"

int main(int count, char** arguments) {
  h5fast::fuzz::expect(count == 2, "the one argument is a folder of inputs");
  int done = 0;
  for (const auto& entry : std::filesystem::directory_iterator(arguments[1])) {
    std::ifstream file(entry.path(), std::ios::binary);
    const std::vector<uint8_t> input(std::istreambuf_iterator<char>(file), {});
    LLVMFuzzerTestOneInput(input.data(), input.size());
    ++done;
  }
  h5fast::fuzz::expect(done > 0, "the folder has inputs");
  std::printf("%s: %d inputs replayed\n", arguments[0], done);
}
