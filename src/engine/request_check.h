#pragma once

#include "engine/request.h"

namespace strait {

// Throws a Refusal if the prompt is empty, too long or not of this vocabulary, or if a field is out
// of range. Fork points are only hints, so those out of range are ignored.
void check_request(const Request& request, int context, int vocabulary);

}  // namespace strait
