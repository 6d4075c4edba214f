#pragma once

#include "text/jinja/parser.h"
#include "text/jinja/value.h"

namespace strait::jinja {

// Runs a parsed template. Fails, naming the line, on an error or past a limit of size or work.
MarkedText render(const Node& root, Dict variables);

}  // namespace strait::jinja
