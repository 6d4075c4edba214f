#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace strait::jinja {

inline constexpr size_t kMaxSourceBytes = size_t{1} << 20;

// A template's syntax tree. Beside each kind is what its fields hold.
struct Node {
  enum class Kind {
    kConstant,     // value
    kVariable,     // name
    kList,         // items
    kTuple,        // items
    kDict,         // key, value, key, value, ...
    kAttribute,    // object; name, and the same in value
    kItem,         // object, key
    kSlice,        // object, start, stop, step
    kCall,         // callee, arguments
    kFilter,       // subject, arguments; name
    kTest,         // subject, arguments; name
    kKeyword,      // a named argument or a parameter's default; name, and the same in value
    kNot,          // operand
    kAnd,          // left, right
    kOr,           // left, right
    kBinary,       // left, right; the operator in name
    kConditional,  // condition, then, else

    kBlock,  // statements; as an expression, what they print
    kPrint,  // expression
    kIf,     // condition, block, condition, block, ...
    kFor,    // target, items, condition, block, else block
    kSet,    // target, expression
    kMacro,  // a kKeyword for each parameter, block; name
    kBreak,
    kContinue,
  };

  Kind kind;
  int line;
  int height;
  std::string name;
  Value value;
  std::vector<Node> children;
};

// Returns a kBlock. Fails on bad syntax, naming the line.
Node parse(std::string_view source);

}  // namespace strait::jinja
