#pragma once

#include "server/transport.h"

namespace strait::server {

// The page at the server's root, from the files in page/. It is one document that is the same for
// every server, so it can also be the body of a 401, where it asks for the key.
const Response& chat_page();

}  // namespace strait::server
