#include "base/lib_folder.h"

#include <dlfcn.h>
#include <link.h>

#include <array>
#include <climits>

namespace strait {

std::filesystem::path lib_folder() {
  static const char anchor = 0;
  Dl_info symbol{};
  link_map* object = nullptr;
  dladdr1(&anchor, &symbol, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  const bool in_program = *object->l_name == '\0';
  if (in_program) {
    return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib";
  }
  // Unlike the library's name, this holds when the host has changed its directory since.
  std::array<char, PATH_MAX> origin{};
  dlinfo(object, RTLD_DI_ORIGIN, origin.data());
  return origin.data();
}

}  // namespace strait
