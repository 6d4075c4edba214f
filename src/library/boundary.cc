#include "library/boundary.h"

#include <exception>
#include <new>

#include "base/refusal.h"

namespace strait::library {
namespace {

// Keeping the exception keeps its message, and allocates nothing.
thread_local std::exception_ptr last_exception;
thread_local const char* last_message = "";

strait_status to_status(Refusal::Kind kind) {
  if (kind == Refusal::Kind::kPromptTooLong) return STRAIT_PROMPT_TOO_LONG;
  if (kind == Refusal::Kind::kQueueFull) return STRAIT_QUEUE_FULL;
  if (kind == Refusal::Kind::kUnavailable) return STRAIT_OUT_OF_MEMORY;
  return kind == Refusal::Kind::kInternal ? STRAIT_INTERNAL : STRAIT_INVALID;
}

strait_status report(strait_status status, const char* message) {
  last_exception = std::current_exception();
  last_message = message;
  return status;
}

}  // namespace

strait_status report_current_exception() noexcept {
  try {
    throw;
  } catch (const Refusal& refusal) {
    return report(to_status(refusal.kind()), refusal.what());
  } catch (const Error& error) {
    return report(STRAIT_INVALID, error.what());
  } catch (const std::bad_alloc&) {
    return report(STRAIT_OUT_OF_MEMORY,
                  "out of memory; free some, or use a smaller model or input");
  } catch (const std::exception& error) {
    return report(STRAIT_INTERNAL, error.what());
  } catch (...) {
    return report(STRAIT_INTERNAL, "an exception of unknown type");
  }
}

const char* last_error() noexcept { return last_message; }

PlainLocale::PlainLocale() noexcept {
  static const auto plain = newlocale(LC_ALL_MASK, "C", nullptr);
  hosts_ = uselocale(plain);
}

}  // namespace strait::library
