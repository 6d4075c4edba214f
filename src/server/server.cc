#include "server/server.h"

#include <cstdlib>
#include <optional>

#include "server/call.h"
#include "server/notices.h"

namespace strait::server {
namespace {

// After a fault, /health says so for this long before the port closes.
constexpr Seconds kFaultNotice{1};

}  // namespace

class Server::State final : Handler {
 public:
  explicit State(Settings settings) : settings_(std::move(settings)), transport_(settings_, *this) {
    site_.emplace(settings_, transport_, Guard(settings_, transport_.on_loopback()));
    transport_.start();
    settings_.log("listening on " + transport_.url());
    if (!transport_.on_loopback() && settings_.api_keys.empty()) {
      settings_.log("warning: anyone who can reach this address can use the model; set --api-key");
    }
  }

  void serve(const ServedModel& model) {
    Loaded loaded{
        {model.text, model.names, model.context, [this](std::string_view text) { notice(text); }},
        model.service,
        {model.names.front(), model.context, model.cache_config}};
    transport_.run_on_io_thread([&] {
      site_->loaded = &loaded;
      settings_.log("ready on " + transport_.url());
    });
    transport_.wait();
    if (const auto fault = model.service.fault()) {
      fail("the engine failed ({}); start the server again", *fault);
    }
  }

 private:
  std::shared_ptr<Call> open(RequestHead head, Responder& responder) override {
    return open_call(*site_, std::move(head), responder);
  }

  void tick(Clock::time_point now) override {
    if (site_->loaded == nullptr || !site_->loaded->service.fault()) return;
    if (!failed_at_) failed_at_ = now;
    if (now - *failed_at_ >= kFaultNotice) transport_.drain();
  }

  void interrupt(int signal) override {
    if (site_->loaded == nullptr) std::_Exit(0);
    if (std::exchange(interrupted_, true)) std::_Exit(128 + signal);
    transport_.drain();
    settings_.log("stopping once the running requests have ended; a second signal stops at once");
  }

  void notice(std::string_view text) { notices_.add(site_->guard.without_keys(std::string(text))); }

  const Settings settings_;
  Notices notices_{settings_.log};
  std::optional<Clock::time_point> failed_at_;
  bool interrupted_ = false;
  std::optional<Site> site_;
  Transport transport_;  // last, so that its thread and calls end first
};

Server::Server(Settings settings) : state_(std::make_unique<State>(std::move(settings))) {}
Server::~Server() = default;

void Server::serve(const ServedModel& model) { state_->serve(model); }

}  // namespace strait::server
