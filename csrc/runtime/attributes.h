// A call's description, the same whether it came from XLA or from the tuner.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "runtime/failure.h"

namespace jco {

using Integers = std::vector<int64_t>;

class Attributes {
 public:
  using Value = std::variant<int64_t, double, std::string, Integers>;
  using Values = std::map<std::string, Value>;

  explicit Attributes(Values values) : values_(std::move(values)) {}

  const Values& values() const { return values_; }
  bool Has(const std::string& name) const { return values_.contains(name); }
  bool Flag(const std::string& name) const { return Has(name) && Integer(name) != 0; }
  int64_t Integer(const std::string& name) const { return Get<int64_t>(name); }
  double Real(const std::string& name) const { return Get<double>(name); }
  const std::string& Text(const std::string& name) const { return Get<std::string>(name); }
  // XLA has no empty array attribute, so an absent list is an empty one.
  Integers List(const std::string& name) const {
    return Has(name) ? Get<Integers>(name) : Integers{};
  }

  // A word, an integer or a list, as text.
  std::string Spell(const std::string& name) const {
    const Value& value = values_.at(name);
    if (std::holds_alternative<std::string>(value)) return Text(name);
    if (std::holds_alternative<int64_t>(value)) return std::to_string(Integer(name));
    std::string list;
    for (int64_t item : List(name)) list += (list.empty() ? "" : ",") + std::to_string(item);
    return list;
  }

  // The entry of `table` that the named attribute spells.
  template <typename T>
  T Lookup(const std::string& name, const std::map<std::string, T>& table) const {
    const auto entry = table.find(Text(name));
    if (entry == table.end()) throw Failure("unknown " + name + " '" + Text(name) + "'");
    return entry->second;
  }

 private:
  template <typename T>
  const T& Get(const std::string& name) const {
    const auto entry = values_.find(name);
    const T* value = entry == values_.end() ? nullptr : std::get_if<T>(&entry->second);
    if (!value) throw Failure("attribute '" + name + "' is missing or has the wrong type");
    return *value;
  }

  Values values_;
};

}  // namespace jco
