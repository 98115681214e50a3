#include "ops/compiler.h"

#include <algorithm>
#include <cctype>
#include <memory>

#include "runtime/code_cache.h"
#include "runtime/libraries.h"

namespace jco {
namespace {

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

// A file may start by including others.
std::string Expanded(const std::string& file) {
  const std::string directive = "#include \"";
  if (!file.starts_with(directive)) return file;
  const std::string name = file.substr(directive.size(), file.find('.') - directive.size());
  return Expanded(EmbeddedSources().at(name)) + Expanded(file.substr(file.find('\n') + 1));
}

std::string Compile(const std::string& source, int architecture) {
  nvrtcProgram program;
  JCO_NVRTC(nvrtcCreateProgram, &program, source.c_str(), "kernel.cu", 0, nullptr, nullptr);
  const std::unique_ptr<nvrtcProgram, nvrtcResult (*)(nvrtcProgram*)> owner(
      &program, Nvrtc().nvrtcDestroyProgram);
  const std::string target = "--gpu-architecture=sm_" + std::to_string(architecture);
  // By default NVRTC lifts the stack limit of the whole process, and of any child started
  // meanwhile.
  const char* options[] = {target.c_str(), "--std=c++17", "--device-as-default-execution-space",
                           "--modify-stack-limit=false"};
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

}  // namespace

bool IsConstant(const std::string& name) {
  return std::isupper(static_cast<unsigned char>(name[0]));
}

std::string KernelSource(const Attributes& attributes) {
  std::string source;
  for (const auto& [name, value] : attributes.values()) {
    if (IsConstant(name)) {
      const std::string text = attributes.Spell(name);
      const bool is_text = std::holds_alternative<std::string>(value);
      source += "#define " + Word(name) + " " + (is_text ? Word(text) : text) + "\n";
    }
  }
  return source + EmbeddedSources().at("prelude") +
         Expanded(attributes.Lookup("kernel", EmbeddedSources()));
}

std::string KernelKey(const Attributes& attributes, int architecture) {
  return std::to_string(architecture) + "\n" + KernelSource(attributes);
}

std::string KernelCode(const Attributes& attributes, int architecture) {
  const std::string key = KernelKey(attributes, architecture);
  if (auto kept = FindCode(key)) return *kept;
  std::string code = Compile(KernelSource(attributes), architecture);
  KeepCode(key, code);
  return code;
}

}  // namespace jco
