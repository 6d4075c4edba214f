#pragma once

#include "server/api.h"

namespace strait::server {

Outcome handle_chat(ApiRequest request, const ApiContext& context);
Outcome handle_completion(ApiRequest request, const ApiContext& context);

}  // namespace strait::server
