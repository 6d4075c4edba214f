#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/settings.h"

namespace strait {
class Service;
class TextModel;
}  // namespace strait

namespace strait::server {

struct ServedModel {
  const TextModel& text;
  Service& service;
  std::vector<std::string> names;
  int context = 0;
  std::map<std::string, std::string> cache_config;  // the labels of a metric
};

// A server's life: it listens from the start, answering 503 while the caller loads a model. A
// signal during that time ends the process, since there is nothing to finish.
class Server {
 public:
  explicit Server(Settings settings);
  ~Server();

  // Returns when a signal has come and the last request has ended. Throws if the engine fails.
  void serve(const ServedModel& model);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace strait::server
