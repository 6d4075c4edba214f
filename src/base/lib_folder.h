#pragma once

#include <filesystem>

namespace strait {

// The lib/ folder of the build or installation that this program or library belongs to, wherever
// that has been moved.
std::filesystem::path lib_folder();

}  // namespace strait
