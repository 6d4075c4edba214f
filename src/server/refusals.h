#pragma once

#include <new>

#include "base/quote.h"
#include "base/refusal.h"

namespace strait::server {

// The exception being handled, as the client is told of it.
inline Refusal current_refusal() {
  using Kind = Refusal::Kind;
  try {
    throw;
  } catch (const Refusal& refusal) {
    return refusal;
  } catch (const Error& error) {
    return {Kind::kInvalid, error.what()};
  } catch (const std::bad_alloc&) {
    return {Kind::kUnavailable, "the server is out of memory; try again, or send less"};
  } catch (const std::exception& error) {
    return {Kind::kInternal, "the server failed: " + quote(error.what())};
  }
}

}  // namespace strait::server
