#pragma once

#include <cstdint>
#include <string>

namespace strait {

// Such as "1.41 GiB".
std::string format_bytes(int64_t bytes);

}  // namespace strait
