#include "jit/compiler.h"

#include <dlfcn.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <condition_variable>
#include <memory>
#include <thread>

#include "kernels/list.h"
#include "runtime/code_cache.h"
#include "runtime/libraries.h"

namespace jco {
namespace {

// Defines kSourceNames, kSourceTexts and kSourcesDigest.
#include "kernel_sources.inc"

// Attributes come from stored programs too, and must not be able to carry code.
const std::string& Word(const std::string& text) {
  if (!std::ranges::all_of(text, [](unsigned char c) { return std::isalnum(c) || c == '_'; })) {
    throw Failure("'" + text + "' is not a single word, so it cannot be a kernel's constant");
  }
  return text;
}

// From 12.8, NVRTC asks now and then whether to go on.
void StopWhen(nvrtcProgram program, std::atomic<bool>* abandoned) {
  const auto set = reinterpret_cast<decltype(&nvrtcSetFlowCallback)>(
      dlsym(Nvrtc().library, "nvrtcSetFlowCallback"));
  const auto stops = [](void* flag, void*) -> int {
    return *static_cast<std::atomic<bool>*>(flag);
  };
  if (set && abandoned) set(program, stops, abandoned);
}

std::string Compile(const std::string& source, int architecture, std::atomic<bool>* abandoned) {
  nvrtcProgram program;
  JCO_NVRTC(nvrtcCreateProgram, &program, source.c_str(), "kernel.cu",
            Narrow<int>(std::size(kSourceNames)), kSourceTexts, kSourceNames);
  const std::unique_ptr<nvrtcProgram, nvrtcResult (*)(nvrtcProgram*)> owner(
      &program, Nvrtc().nvrtcDestroyProgram);
  StopWhen(program, abandoned);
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

std::string CodeOf(const Attributes& attributes, int architecture, std::atomic<bool>* abandoned) {
  const std::string key = KernelKey(attributes, architecture);
  if (auto kept = FindCode(key)) return *kept;
  std::string code = Compile(KernelSource(attributes), architecture, abandoned);
  KeepCode(key, code);
  return code;
}

// These are C++ threads, because Python starts none once its main thread has returned.
struct Workers {
  std::mutex mutex;
  std::condition_variable changed;
  size_t running = 0;
};

Workers& workers = *new Workers;

struct Batch {
  const std::vector<Attributes> kernels;
  const int architecture;
  std::vector<bool> done = std::vector<bool>(kernels.size());  // Guarded by the workers' mutex.
  std::atomic<size_t> next = 0;
  std::atomic<bool> abandoned = false;
};

void Work(const std::shared_ptr<Batch> batch) {
  for (size_t i; !batch->abandoned && (i = batch->next++) < batch->kernels.size();) {
    Refusal([&] { CodeOf(batch->kernels[i], batch->architecture, &batch->abandoned); });
    std::lock_guard lock(workers.mutex);
    batch->done[i] = true;
    workers.changed.notify_all();
  }
  std::lock_guard lock(workers.mutex);
  --workers.running;
  workers.changed.notify_all();
}

size_t UsableCores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) ? 1 : Narrow<size_t>(CPU_COUNT(&cores));
}

}  // namespace

std::string KernelSource(const Attributes& attributes) {
  const Launch launch = DescribeLaunch(attributes);
  std::string source = "#define THREADS " + std::to_string(launch.threads) +
                       "\n#define SHARED_BYTES " + std::to_string(launch.shared_bytes()) + "\n";
  for (const auto& [name, value] : attributes.values()) {
    if (IsConstant(name)) {
      const std::string text = attributes.Spell(name);
      const bool is_text = std::holds_alternative<std::string>(value);
      source += "#define " + Word(name) + " " + (is_text ? Word(text) : text) + "\n";
    }
  }
  return source + "#include \"kernels/" + attributes.Lookup("kernel", Kernels()).source + "\"\n";
}

std::string KernelKey(const Attributes& attributes, int architecture) {
  return std::to_string(architecture) + " " + kSourcesDigest + "\n" + KernelSource(attributes);
}

std::string KernelCode(const Attributes& attributes, int architecture) {
  return CodeOf(attributes, architecture, nullptr);
}

std::vector<bool> CompileKernels(std::vector<Attributes> kernels, int architecture,
                                 double seconds) {
  const auto batch = std::shared_ptr<Batch>(new Batch{std::move(kernels), architecture});
  std::unique_lock lock(workers.mutex);
  for (size_t n = std::min(UsableCores(), batch->kernels.size()); n > 0; --n) {
    std::thread(Work, batch).detach();
    ++workers.running;
  }
  workers.changed.wait_for(lock, std::chrono::duration<double>(seconds), [&] {
    return std::find(batch->done.begin(), batch->done.end(), false) == batch->done.end();
  });
  batch->abandoned = true;
  return batch->done;
}

void WaitForCompilers() {
  std::unique_lock lock(workers.mutex);
  workers.changed.wait(lock, [] { return workers.running == 0; });
}

}  // namespace jco
