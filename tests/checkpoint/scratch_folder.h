#pragma once

#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

#include "base/error.h"

namespace strait {

// A test with an empty folder of its own.
class ScratchFolder : public testing::Test {
 protected:
  ScratchFolder() {
    std::string name = testing::TempDir() + "strait-XXXXXX";
    folder = mkdtemp(name.data());
  }
  ~ScratchFolder() override { std::filesystem::remove_all(folder); }

  std::filesystem::path write(const std::string& name, const std::string& bytes) const {
    std::ofstream(folder / name, std::ios::binary) << bytes;
    return folder / name;
  }

  std::filesystem::path folder;
};

// The message of the Error that `action` throws, which must be one line.
template <class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(std::string(error.what()).find('\n'), std::string::npos);
    return error.what();
  }
  return "no error";
}

}  // namespace strait
