#pragma once

#include <memory>
#include <string_view>

#include "base/tensor_source.h"

// What --quantization does.
namespace strait {

class Recipe;

// Puts the modules that a release in this format would quantise into it. "fp8" is Qwen's block
// recipe, so the format with a scale for each row goes by "fp8_channel". Throws for any other name.
std::shared_ptr<const Recipe> named_recipe(std::string_view name);

// Whether quantise_on_load() takes this name. The other formats are only for dummy weights.
bool is_computable(std::string_view name);
void check_computable(std::string_view name);

// The tensors of `floats` under named_recipe(). A source that has that format already is returned
// as it is, and one that has another is refused.
std::unique_ptr<TensorSource> quantise_on_load(std::unique_ptr<TensorSource> floats,
                                               std::string_view name);

}  // namespace strait
