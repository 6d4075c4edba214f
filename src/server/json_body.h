#pragma once

#include <string_view>

#include "text/tools.h"

namespace strait::server {

// The object that a request's body holds, in time and memory linear in its size. Of equal keys the
// last counts. Throws a Refusal that names the place of a fault or of a limit passed, and
// calls the text `what`.
Json parse_body(std::string_view text, std::string_view what = "the body");

}  // namespace strait::server
