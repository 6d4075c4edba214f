#include "cli/batch.h"
#include "cli/console.h"
#include "cli/serve.h"

namespace strait {

int serve_main(int, char**, const EngineHook&) {
  print_error("this build has no server; use ./run serve, or build with -DSTRAIT_SERVER=ON");
  return 1;
}

int batch_main(int, char**, const EngineHook&) {
  print_error("this build has no server; use ./run batch, or build with -DSTRAIT_SERVER=ON");
  return 1;
}

}  // namespace strait
