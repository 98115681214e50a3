#include "runtime/code_cache.h"

#include <deque>
#include <mutex>
#include <unordered_map>

namespace jco {
namespace {

// Code only has to last from lowering to the first run; the bound keeps host memory level.
constexpr size_t kMostBytes = 128 << 20;

struct Cache {
  std::mutex mutex;
  std::unordered_map<std::string, std::string> code;
  std::deque<const std::string*> oldest_first;
  size_t bytes = 0;
};

Cache& cache = *new Cache;

}  // namespace

std::optional<std::string> FindCode(const std::string& key) {
  std::lock_guard lock(cache.mutex);
  const auto entry = cache.code.find(key);
  if (entry == cache.code.end()) return std::nullopt;
  return entry->second;
}

void KeepCode(const std::string& key, std::string code) {
  std::lock_guard lock(cache.mutex);
  const auto [entry, is_new] = cache.code.emplace(key, std::move(code));
  if (!is_new) return;
  cache.oldest_first.push_back(&entry->first);
  cache.bytes += key.size() + entry->second.size();
  while (cache.bytes > kMostBytes) {
    const auto oldest = cache.code.find(*cache.oldest_first.front());
    cache.oldest_first.pop_front();
    cache.bytes -= oldest->first.size() + oldest->second.size();
    cache.code.erase(oldest);
  }
}

}  // namespace jco
