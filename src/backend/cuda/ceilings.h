#pragma once

#include "backend/backend.h"
#include "backend/cuda/call.h"

namespace strait::cuda {

// Times a plain read and a large cuBLASLt product, on 1 GiB that it borrows.
Ceilings measure_ceilings(Gpu& gpu);

}  // namespace strait::cuda
