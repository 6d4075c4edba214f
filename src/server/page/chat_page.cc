#include "server/page/chat_page.h"

#include <openssl/evp.h>
#include <openssl/sha.h>

#include <array>

namespace strait::server {
namespace {

#include "page_sources.inc"

// How a Content-Security-Policy names an inline script or style.
std::string hash_source(std::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  std::array<unsigned char, 2 * SHA256_DIGEST_LENGTH> base64{};
  EVP_EncodeBlock(base64.data(), digest.data(), digest.size());
  return fmt::format("'sha256-{}'", reinterpret_cast<const char*>(base64.data()));
}

Response make_chat_page() {
  std::string page(kPageMarkup);
  page.insert(page.find("</script>"), kPageScript);
  page.insert(page.find("</style>"), kPageStyle);
  // With no Trusted Types policy allowed, the browser refuses to turn any string into markup.
  std::string policy = fmt::format(
      "default-src 'none'; script-src {}; style-src {}; connect-src 'self'; img-src data:; "
      "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
      "require-trusted-types-for 'script'; trusted-types 'none'",
      hash_source(kPageScript), hash_source(kPageStyle));
  return {.content_type = "text/html; charset=utf-8",
          .body = std::move(page),
          .headers = {{"Content-Security-Policy", std::move(policy)},
                      {"X-Content-Type-Options", "nosniff"},
                      {"X-DNS-Prefetch-Control", "off"},
                      {"Cache-Control", "no-cache"}}};
}

}  // namespace

const Response& chat_page() {
  static const Response page = make_chat_page();
  return page;
}

}  // namespace strait::server
