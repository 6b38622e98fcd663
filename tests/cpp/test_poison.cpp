// AddressSanitizer knows nothing of pages that we hand out ourselves, unless we poison them.
#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>

#include "device/memory/memory.h"
#include "kernels/scratch.h"
#include "matchers.h"

namespace softnpu::device {
namespace {

bool is_fenced(void* data, size_t nbytes) {
  return __asan_region_is_poisoned(data, nbytes) == nullptr &&
         __asan_address_is_poisoned(static_cast<char*>(data) + nbytes) != 0;
}

bool is_poisoned(const void* data, size_t nbytes) {
  return __asan_address_is_poisoned(data) != 0 &&
         __asan_address_is_poisoned(static_cast<const char*>(data) + nbytes - 1) != 0;
}

TEST_CASE("poison follows each block and fills freed ones") {
  Streams streams(32);
  Memory memory(kGiB, 32, {}, streams, [] { return HostRoom{kTiB, "plenty"}; });
  for (const size_t nbytes : {5000, 4999, 512, 1, 2 << 20, 5 << 20}) {
    for (void* data : {memory.allocate({}, nbytes).data, memory.allocate_scratch({}, nbytes)}) {
      REQUIRE(is_fenced(data, nbytes));
      memory.free(data);
      REQUIRE(is_poisoned(data, nbytes));
    }
  }
}

TEST_CASE("poison follows a kernels scratch and fills it afterwards") {
  for (const size_t nbytes : {4096, 100, 64}) {
    const void* data = nullptr;
    {
      const kernels::Scratch scratch(nbytes);
      const kernels::Scratch next(nbytes);
      data = scratch.as<void>();
      REQUIRE(is_fenced(scratch.as<void>(), nbytes));
    }
    REQUIRE(is_poisoned(data, nbytes));
  }
}

}  // namespace
}  // namespace softnpu::device
#endif
