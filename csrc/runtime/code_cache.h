// Recently compiled GPU code, ours and cuDNN's. Python fills it from the disk cache and back.
#pragma once

#include <optional>
#include <string>

namespace jco {

std::optional<std::string> FindCode(const std::string& key);
void KeepCode(const std::string& key, std::string code);

}  // namespace jco
