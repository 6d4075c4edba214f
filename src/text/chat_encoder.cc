#include "text/chat_encoder.h"

#include <string_view>
#include <utility>

#include "base/refusal.h"
#include "text/chat/fork_points.h"
#include "text/chat/messages.h"
#include "text/chat/template_traits.h"
#include "text/chat/variables.h"
#include "text/jinja/from_json.h"
#include "text/jinja/strings.h"
#include "text/reasoning_splitter.h"

namespace strait {
namespace {

using jinja::Value;

// Whether the last turn is the assistant's, and has a <think> that nothing closes.
bool ends_in_reasoning(const MarkedText& prompt, const TemplateTraits& traits) {
  const size_t open = prompt.rfind(kThinkOpen, Origin::kAssistant);
  if (open == kNpos || prompt.find(kThinkClose, Origin::kAssistant, open) != kNpos) return false;
  const size_t reasoning = open + kThinkOpen.size() + 1;  // past its newline
  return prompt.origin(open) != Origin::kUser &&
         prompt.find(traits.turn_end, Origin::kTemplate, reasoning) == kNpos;
}

bool ends_after_reasoning(const MarkedText& prompt) {
  return jinja::strip(prompt.str(), jinja::Ends::kRight).ends_with(kThinkClose);
}

}  // namespace

struct ChatEncoder::State {
  Tokenizer tokenizer;
  ChatTemplate chat_template;
  jinja::Dict default_variables;
  TemplateTraits traits;
  bool reasons = false;

  void offer_tools(const ToolUse& tool_use, jinja::Dict& variables) const {
    if (tool_use.tools.empty()) return;
    if (traits.tool_format != ToolFormat::kNone) {
      variables.set("tools", jinja::from_json(tool_use.tools, Origin::kUser));
    } else if (tool_use.choice != ToolUse::Choice::kNone) {
      throw Refusal(Refusal::Kind::kInvalid,
                    "the model's chat template does not offer tools as <tool_call> blocks; leave "
                    "the tools out, or use a model or --chat-template that does",
                    "tools");
    }
  }
};

ChatEncoder::ChatEncoder(Tokenizer tokenizer, ChatTemplate chat_template,
                         const Json& default_variables) {
  State state{std::move(tokenizer), std::move(chat_template)};
  add_variables(state.chat_template, default_variables, state.default_variables);
  state.traits = probe_template(state.chat_template, state.default_variables);
  state.reasons = state.chat_template.mentions(kThinkOpen) || state.tokenizer.find(kThinkOpen);
  state_ = std::make_shared<State>(std::move(state));
}

ToolFormat ChatEncoder::tool_format() const { return state_->traits.tool_format; }

bool ChatEncoder::reasons() const { return state_->reasons; }

ChatPrompt ChatEncoder::encode(const Conversation& conversation, bool with_text) const {
  const auto& [tokenizer, chat_template, default_variables, traits, reasons] = *state_;
  if (conversation.continue_final_message && conversation.add_generation_prompt) {
    fail("continue_final_message and add_generation_prompt are both on; turn one of them off");
  }
  jinja::Dict variables = default_variables;
  add_conversation_variables(chat_template, conversation, variables);
  state_->offer_tools(conversation.tool_use, variables);
  const TemplateMessages messages(conversation, traits);
  variables.set("messages", messages.list());
  variables.set("add_generation_prompt", Value::of_bool(conversation.add_generation_prompt));
  const MarkedText text = messages.complete(chat_template.render(variables));

  const bool offers_tools = variables.get("tools").truthy();
  std::vector<size_t> places = find_fork_offsets(
      text, {.user_header = traits.user_header,
             .assistant_header = traits.assistant_header,
             .turn_end = traits.turn_end,
             .system_text = messages.system_text(),
             .offers_tools = offers_tools,
             .in_tool_loop = offers_tools || messages.ends_with_tool_result(),
             .drops_reasoning = reasons && !preserves_reasoning(chat_template, variables),
             .replies_to_query =
                 messages.replies_since_query() + (conversation.add_generation_prompt ? 1 : 0)});

  ChatPrompt prompt{.ids = tokenizer.encode(text, places),
                    .in_reasoning = ends_in_reasoning(text, traits)};
  prompt.may_open_reasoning = reasons && conversation.add_generation_prompt &&
                              !prompt.in_reasoning && !ends_after_reasoning(text);
  if (with_text) prompt.text = text.str();
  for (const size_t place : places) {
    const auto point = static_cast<int>(place);
    if (point > (prompt.fork_points.empty() ? 0 : prompt.fork_points.back())) {
      prompt.fork_points.push_back(point);
    }
  }
  return prompt;
}

}  // namespace strait
