#include "ops/compiler.h"

#include <algorithm>
#include <cctype>
#include <deque>
#include <memory>
#include <mutex>

#include "runtime/libraries.h"

namespace jco {
namespace {

struct Compiled {
  std::string source;
  int architecture;
  std::string code;
};

// Code only has to last from lowering to the first run; the bound keeps host memory level.
constexpr size_t kMostRemembered = 1024;
std::mutex& mutex = *new std::mutex;
std::deque<Compiled>& remembered = *new std::deque<Compiled>;

const std::map<std::string, std::string>& EmbeddedSources() {
  static const auto& sources = *new std::map<std::string, std::string>{
#include "kernel_sources.inc"
  };
  return sources;
}

// Attributes come from stored programs too, and must not be able to carry code.
const std::string& Word(const std::string& text) {
  if (!std::ranges::all_of(text, [](unsigned char c) { return std::isalnum(c) || c == '_'; })) {
    throw Failure("'" + text + "' is not a single word, so it cannot be a kernel's constant");
  }
  return text;
}

std::string Spell(const Attributes& attributes, const std::string& name) {
  const Attributes::Value& value = attributes.values().at(name);
  if (std::holds_alternative<std::string>(value)) return Word(attributes.Text(name));
  if (std::holds_alternative<int64_t>(value)) return std::to_string(attributes.Integer(name));
  std::string list;
  for (int64_t item : attributes.List(name)) list += (list.empty() ? "" : ",") + std::to_string(item);
  return list;
}

std::string Compile(const std::string& source, int architecture) {
  nvrtcProgram program;
  JCO_NVRTC(nvrtcCreateProgram, &program, source.c_str(), "kernel.cu", 0, nullptr, nullptr);
  const std::unique_ptr<nvrtcProgram, nvrtcResult (*)(nvrtcProgram*)> owner(
      &program, Nvrtc().nvrtcDestroyProgram);
  const std::string target = "--gpu-architecture=sm_" + std::to_string(architecture);
  const char* options[] = {target.c_str(), "--std=c++17", "--device-as-default-execution-space"};
  const nvrtcResult status =
      Nvrtc().nvrtcCompileProgram(program, Narrow<int>(std::size(options)), options);
  size_t size;
  if (status != NVRTC_SUCCESS) {
    JCO_NVRTC(nvrtcGetProgramLogSize, program, &size);
    std::string log(size, '\0');
    JCO_NVRTC(nvrtcGetProgramLog, program, log.data());
    throw Failure(std::string(Nvrtc().nvrtcGetErrorString(status)) + ": " + log.c_str());
  }
  JCO_NVRTC(nvrtcGetCUBINSize, program, &size);
  std::string code(size, '\0');
  JCO_NVRTC(nvrtcGetCUBIN, program, code.data());
  return code;
}

auto Find(const std::string& source, int architecture) {
  return std::ranges::find_if(remembered, [&](const Compiled& compiled) {
    return compiled.architecture == architecture && compiled.source == source;
  });
}

}  // namespace

std::string KernelSource(const Attributes& attributes) {
  std::string source;
  for (const auto& [name, value] : attributes.values()) {
    if (std::isupper(static_cast<unsigned char>(name[0]))) {
      source += "#define " + Word(name) + " " + Spell(attributes, name) + "\n";
    }
  }
  return source + EmbeddedSources().at("prelude") + attributes.Lookup("kernel", EmbeddedSources());
}

std::string KernelCode(const std::string& source, int architecture) {
  {
    std::lock_guard lock(mutex);
    if (auto found = Find(source, architecture); found != remembered.end()) return found->code;
  }
  std::string code = Compile(source, architecture);
  SupplyKernelCode(source, architecture, code);
  return code;
}

void SupplyKernelCode(const std::string& source, int architecture, std::string code) {
  std::lock_guard lock(mutex);
  if (Find(source, architecture) != remembered.end()) return;
  if (remembered.size() == kMostRemembered) remembered.pop_front();
  remembered.push_back({source, architecture, std::move(code)});
}

}  // namespace jco
