#pragma once

#include <c10/core/ScalarType.h>

#include "core/memory/array.h"

namespace pgsdk {

const DType& dtype_of(c10::ScalarType type);

}  // namespace pgsdk
