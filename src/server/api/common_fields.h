#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/api/field.h"

// The fields that several APIs spell alike. The service checks token ids and most limits, as it
// does for every query.
namespace strait::server {

// The sampling fields, seed, stop, logit_bias, and vLLM's extensions for sampling, stopping,
// structured output and scheduling. Not the limit on tokens, which each API names differently.
void read_sampling(Body& body, Query& query);

// chat_template_kwargs, add_generation_prompt and continue_final_message. Refuses chat_template.
void read_template_options(Body& body, Conversation& conversation);

std::optional<std::string> read_effort(const Field& effort);
std::vector<std::string> read_stops(const Field& stops);

// Both refuse a second format. A schema is an object, or its JSON text.
void set_format(const Field& field, AnswerFormat::Kind kind, Query& query);
void set_schema(const Field& schema, Query& query);

// Refuses a content part that holds an image, audio, video or a file. Nothing is ever fetched.
void refuse_media(const Field& part);

}  // namespace strait::server
