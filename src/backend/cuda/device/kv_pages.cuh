#pragma once

#include "backend/cuda/device/basics.cuh"

namespace strait::cuda {

// A page is [key or value][head][token][element].
struct KvPages {
  Rows<Act> pages;
  int heads;
  int head_size;

  STRAIT_DEVICE Act* keys(int page, int head) const {
    return pages[page] + head * kPageTokens * head_size;
  }
  STRAIT_DEVICE Act* values(int page, int head) const { return keys(page, heads + head); }
};

}  // namespace strait::cuda
