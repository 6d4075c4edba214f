#include <openssl/crypto.h>

namespace {

// OpenSSL would read its settings, which can load code, from the path of the build environment. On
// another machine, anyone may own that path.
[[gnu::constructor]] void ignore_openssl_settings() {
  OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG, nullptr);
}

}  // namespace
