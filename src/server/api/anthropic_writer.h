#pragma once

#include <memory>
#include <string>

#include "server/api.h"

namespace strait::server {

std::unique_ptr<ReplyWriter> make_anthropic_writer(const ApiContext& context, bool stream);

std::string anthropic_error_body(const Refusal& refusal);

}  // namespace strait::server
