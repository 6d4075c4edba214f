#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory_resource>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/id_pool.h"
#include "plan/step.h"

namespace strait {

constexpr int pages_for(int tokens) { return tokens / kPageTokens + (tokens % kPageTokens != 0); }

// Names the cache entries of a sequence: entry p depends on `root` and on tokens[0] to tokens[p].
struct CacheKey {
  std::string_view root;
  std::span<const int32_t> tokens;

  int length() const { return static_cast<int>(tokens.size()); }
  CacheKey up_to(int most) const { return {root, tokens.first(std::min(most, length()))}; }
};

// A radix tree of cached tokens, which keeps the pages that hold their entries.
class PrefixTree {
 public:
  // A run of positions within one page. That page also has the entries before `start`.
  struct Node {
    std::pmr::map<int32_t, Node*> children;  // by their first token
    Node* parent = nullptr;                  // null in a root, which has no positions
    std::string_view root;                   // set in a root
    int start = 0;
    int end = 0;
    int32_t page = 0;
    int32_t slot = kNoSlot;  // of the state saved at `end`
    int64_t last_use = 0;
    std::array<int32_t, kPageTokens> tokens{};  // by place in the page

    int32_t first_token() const { return tokens[start % kPageTokens]; }
  };

  // A length, and the node that has the position before it. The node is null at length 0.
  struct Place {
    Node* node = nullptr;
    int length = 0;
  };

  explicit PrefixTree(IdPool& pages) : pages_(pages) {}

  // The longest start of the key that is cached.
  Place find(CacheKey key) const;
  // The pages of the positions before a place.
  static void list_pages(Place place, std::vector<int32_t>& pages);

  // Adds what is missing of a key whose entries are in `pages`, and returns the node that ends
  // with it. The key is not empty.
  Node& insert(CacheKey key, std::span<const int32_t> pages);
  // Marks a node and all above it as just used.
  void touch(Node& node);

  Node* oldest_leaf() const { return leaves_.empty() ? nullptr : leaves_.begin()->second; }
  int64_t now() const { return clock_; }
  // Returns its parent, or null if that is a root.
  Node* remove(Node& leaf);

 private:
  Node& make_node();
  Node& root_of(std::string_view name);
  Node& split(Node& node, int position);
  Node& append(Node& parent, CacheKey key, int32_t page);

  IdPool& pages_;
  // Owns the nodes, and allocates only when the tree passes its largest size so far.
  std::pmr::unsynchronized_pool_resource memory_;
  std::pmr::map<std::pmr::string, Node*, std::less<>> roots_{&memory_};
  // By last use. Nodes that were used together lie on one path, so only one of them is a leaf.
  std::pmr::map<int64_t, Node*> leaves_{&memory_};
  int64_t clock_ = 0;
};

}  // namespace strait
