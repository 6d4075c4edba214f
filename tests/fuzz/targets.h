#pragma once

#include <string_view>

// A target gives one input to a parser and checks the result. It throws an Error if Strait refuses
// the input. Any other exception is a finding, as is a crash or a hang.
//
// An input may have several parts, with a NUL between them. Targets work in the current folder,
// where fuzz_seeds.py has put a model and tokenizers.
namespace strait::fuzz {

void safetensors_file(std::string_view input);
void quantised_modules(std::string_view input);  // config.json, a safetensors header, data
void gguf_file(std::string_view input);
void tokenizer_files(std::string_view input);  // tokenizer.json, tokenizer_config.json, text
void tokenizer_text(std::string_view input);
void chat_template(std::string_view input);  // the source, its variables as JSON
void tool_calls(std::string_view input);     // the schema of a tool's parameters, a reply
void api_request(std::string_view input);    // a path, the body, a reply

// Runs the target that $FUZZ_TARGET names.
void run_target(std::string_view input);

// Takes the first part off an input.
std::string_view take_part(std::string_view& input);

void write_file(const char* name, std::string_view bytes);

// Ends the program unless `holds`.
void require(bool holds, std::string_view what);
bool is_utf8(std::string_view text);

}  // namespace strait::fuzz
