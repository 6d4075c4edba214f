// Usage: hub_fetch config|text|:TAG REPO [REVISION]
// Prints the path that fetch_snapshot returns, for the tests in this folder.

#include <string_view>

#include "base/error.h"
#include "checkpoint/hub/hub.h"

int main(int argc, char** argv) {
  try {
    if (argc < 3) strait::fail("usage: hub_fetch config|text|:TAG REPO [REVISION]");
    strait::HubRequest request{.repo = argv[2]};
    if (std::string_view(argv[1]) == "config") request.files = strait::HubFiles::kConfig;
    if (argv[1][0] == ':') {
      request.files = strait::HubFiles::kGguf;
      request.tag = argv[1] + 1;
    }
    if (argc > 3) request.revision = argv[3];
    fmt::print("{}\n", strait::fetch_snapshot(request).string());
    return 0;
  } catch (const strait::Error& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}
