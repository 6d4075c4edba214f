#include "backend/cpu/mapping.h"

#include <sys/mman.h>

#include "base/error.h"

namespace strait::cpu {

Mapping::Mapping(int64_t bytes, Pages pages) : size_(bytes) {
  void* address = mmap(nullptr, size_, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) {
    fail("cannot map {} MB of memory; use a smaller model or a shorter context", bytes >> 20);
  }
  data_ = static_cast<std::byte*>(address);
  // Only advice: without it the memory is slower, or less thrifty, but works the same.
  madvise(address, size_, pages == Pages::kHuge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

Mapping::~Mapping() { munmap(data_, size_); }

}  // namespace strait::cpu
