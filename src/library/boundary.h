#pragma once

#include <clocale>

#include "strait/strait.h"

// What keeps the library and its host apart.
namespace strait::library {

// Gives the status of the exception being handled, and keeps its message for this thread.
strait_status report_current_exception() noexcept;
const char* last_error() noexcept;

// Flags and schemas have numbers such as 0.5, whatever locale the host has set.
class PlainLocale {
 public:
  PlainLocale() noexcept;
  PlainLocale(const PlainLocale&) = delete;
  ~PlainLocale() { uselocale(hosts_); }

 private:
  locale_t hosts_;
};

// Runs the body of a function of the C API.
strait_status guarded(const auto& body) noexcept {
  const PlainLocale locale;
  try {
    return body();
  } catch (...) {
    return report_current_exception();
  }
}

}  // namespace strait::library
