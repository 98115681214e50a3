// Work that may outlast the call that started it. These are C++ threads, because Python starts none
// once its main thread has returned.
#pragma once

#include <functional>

namespace jco {

size_t UsableCores();

void InBackground(std::function<void()> work);

// NVRTC and cuDNN crash if the process exits under them.
void WaitForBackground();

}  // namespace jco
