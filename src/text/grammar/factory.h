#pragma once

#include <memory>

#include "text/filter_factory.h"
#include "text/tokenizer.h"

namespace strait {

// Returns at once: the tables that grammars need are built when the first one is compiled.
std::unique_ptr<FilterFactory> make_filter_factory(Tokenizer tokenizer);

}  // namespace strait
