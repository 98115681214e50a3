// Sole ownership of an NVIDIA handle.
#pragma once

#include <memory>
#include <type_traits>

#include "runtime/libraries.h"

namespace jco {

// The status of a release is dropped: a destructor has nobody to report to.
template <typename Handle>
using OwnedByDriver = std::unique_ptr<std::remove_pointer_t<Handle>, CUresult (*)(Handle)>;
template <typename Handle>
using OwnedByCudnn = std::unique_ptr<std::remove_pointer_t<Handle>, cudnnStatus_t (*)(Handle)>;

}  // namespace jco
