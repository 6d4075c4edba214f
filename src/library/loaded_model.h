#pragma once

#include <memory>

#include "cli/load_flags.h"
#include "engine/service.h"
#include "server/api.h"

namespace strait::library {

// A model and its running engine, as `serve` has them. Any number of threads may use one.
class LoadedModel {
 public:
  explicit LoadedModel(const LoadArguments& arguments);

  const Tokenizer& tokenizer() const { return text_.tokenizer(); }
  // What the server's adapters need to read a request for it.
  const server::ApiContext& api() const { return api_; }
  Service& service() { return service_; }

 private:
  ModelFiles files_;
  TextModel text_;
  Engine engine_;
  std::unique_ptr<FilterFactory> filters_;
  server::ApiContext api_;
  Service service_;
};

}  // namespace strait::library
