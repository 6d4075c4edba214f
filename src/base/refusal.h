#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "base/error.h"

namespace strait {

// Why a request gets no reply. Each API turns it into its own status and error body. A plain Error
// that a request causes counts as kInvalid.
class Refusal : public Error {
 public:
  enum class Kind : uint8_t {
    kInvalid,
    kPromptTooLong,
    kUnauthorised,
    kForbidden,
    kNotFound,
    kWrongMethod,
    kTooLarge,
    kQueueFull,
    kUnavailable,  // the server is starting or stopping
    kInternal,
  };

  // `field` is the part of the request at fault, such as "messages[2].content", or empty.
  Refusal(Kind kind, const std::string& message, std::string field = {})
      : Error(message), kind_(kind), field_(std::move(field)) {}

  Kind kind() const { return kind_; }
  const std::string& field() const { return field_; }

 private:
  Kind kind_;
  std::string field_;
};

}  // namespace strait
