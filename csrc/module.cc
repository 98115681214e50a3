// The extension's Python face. jax_cudnn_ops/_extension.pyi gives the signatures.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "cudnn/block_list.h"
#include "cudnn/engines.h"
#include "cudnn/plans.h"
#include "cudnn/signatures.h"
#include "jit/compiler.h"
#include "jit/kernel_plan.h"
#include "jit/launch.h"
#include "jit/queue.h"
#include "kernels/common/rounds.h"
#include "kernels/convolution/check.h"
#include "pointwise/primitives.h"
#include "pointwise/program.h"
#include "runtime/background.h"
#include "runtime/code_cache.h"
#include "runtime/handler.h"
#include "runtime/memory.h"
#include "runtime/stopwatch.h"

namespace jco {
namespace {

namespace nb = nanobind;
using Values = Attributes::Values;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

struct Family {
  PlanFactory factory;
  SignatureReader read;
  XLA_FFI_Handler* instantiate;
};

template <typename Result, typename... Rest>
auto OnValues(Result (*function)(const Attributes&, Rest...)) {
  return [function](Values values, Rest... rest) {
    return function(Attributes(std::move(values)), rest...);
  };
}

template <PlanFactory factory, SignatureReader read>
constexpr Family kFamily{factory, read, Instantiate<factory, read>};

const std::map<std::string, Family> kFamilies{
    {"activation", kFamily<PlanActivation, SameShapeSignature>},
    {"convolution", kFamily<PlanConvolution, ConvolutionSignature>},
    {"kernel", kFamily<PlanKernel, KernelSignature>},
    {"lrn", kFamily<PlanLrn, LrnSignature>},
    {"pooling", kFamily<PlanPooling, PoolingSignature>},
    {"softmax", kFamily<PlanSoftmax, SameShapeSignature>}};

nb::capsule Capsule(XLA_FFI_Handler* handler) { return {reinterpret_cast<void*>(handler)}; }

void BindHandlers(nb::module_& module) {
  module.def("handlers", [] {
    std::map<std::string, std::map<std::string, nb::capsule>> handlers;
    for (const auto& [name, family] : kFamilies) {
      handlers[name] = {{"instantiate", Capsule(family.instantiate)},
                        {"initialize", Capsule(Initialize)},
                        {"execute", Capsule(Execute)}};
    }
    return handlers;
  });
  module.def("state_type", [] {
    static auto info = xla::ffi::MakeTypeInfo<CallState>();
    return std::map<std::string, nb::capsule>{{"type_id", nb::capsule(&CallState::id)},
                                              {"type_info", nb::capsule(&info)}};
  });
  module.def("buffers_of", [](const std::string& family, Values values) {
    const Attributes attributes(std::move(values));
    const auto describe = [](const std::vector<Slice>& slices) {
      std::vector<std::pair<std::string, int64_t>> buffers;
      for (const Slice& slice : slices) buffers.emplace_back(slice.dtype, slice.elements);
      return buffers;
    };
    const Signature signature = CheckedSignature(kFamilies.at(family).read, attributes);
    return std::pair(describe(signature.operands), describe(signature.results));
  });
  module.def("execution_count", ExecutionCount);
  module.def("live_plan_count", LivePlanCount);
  module.def("stop_destroying_plans", StopDestroyingPlans);
}

void BindLibraries(nb::module_& module) {
  module.def("cudnn_version", [] { return Cudnn().cudnnGetVersion(); });
  module.def("spell_cudnn", SpellCudnn);
  module.def("nvrtc_architectures", [] {
    int count;
    JCO_NVRTC(nvrtcGetNumSupportedArchs, &count);
    std::vector<int> architectures(Narrow<size_t>(count));
    JCO_NVRTC(nvrtcGetSupportedArchs, architectures.data());
    return architectures;
  });
  module.def("nvrtc_version", [] {
    std::pair<int, int> version;
    JCO_NVRTC(nvrtcVersion, &version.first, &version.second);
    return version;
  });
  module.def("device_properties", [](int ordinal) {
    const Device& device = Device::Get(ordinal);
    return std::map<std::string, int>{
        {"multiprocessors", device.Attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)},
        {"clock_khz", device.Attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)},
        {"memory_clock_khz", device.Attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)},
        {"memory_bus_bits", device.Attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)},
        {"architecture", device.architecture()},
        {"l2_bytes", device.Attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)},
        {"shared_bytes", device.Attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)}};
  });
  module.def("start_cudnn", [](int ordinal) { Device::Get(ordinal).StartCudnn(); }, WithoutGil());
}

void BindTuning(nb::module_& module) {
  nb::class_<Engine>(module, "Engine")
      .def_ro("id", &Engine::id)
      .def_ro("knobs", &Engine::knobs)
      .def_ro("compiles_at_run_time", &Engine::compiles_at_run_time);
  module.def(
      "rank_engines",
      [](int ordinal, Values values, bool exhaustive) {
        const Attributes attributes(std::move(values));
        Device& device = Device::Get(ordinal);
        CurrentContext context(device);
        return RankEngines(ConvolutionGraph(device, attributes), attributes, exhaustive);
      },
      WithoutGil());
  module.def("is_blocked", [](Values values, int64_t version) {
    const Attributes attributes(std::move(values));
    return IsBlocked(attributes, NamedEngine(attributes), version);
  });

  nb::class_<Plan>(module, "Plan")
      .def_prop_ro("workspace_bytes", &Plan::workspace_bytes)
      .def(
          "time",
          [](Plan& plan, const std::vector<uintptr_t>& addresses, uintptr_t workspace, int launches,
             int rounds) {
            std::vector<void*> buffers;
            for (uintptr_t address : addresses) buffers.push_back(reinterpret_cast<void*>(address));
            return TimePlan(plan, buffers, reinterpret_cast<void*>(workspace), launches, rounds);
          },
          WithoutGil());
  module.def(
      "plan",
      [](int ordinal, const std::string& family, Values values) {
        return SharedPlan(kFamilies.at(family).factory, Device::Get(ordinal),
                          Attributes(std::move(values)));
      },
      WithoutGil());
  module.def(
      "plan_within",
      [](double seconds, int ordinal, const std::string& family, Values values) {
        return SharedPlanWithin(seconds, kFamilies.at(family).factory, Device::Get(ordinal),
                                Attributes(std::move(values)));
      },
      WithoutGil());
  module.def(
      "build_plans",
      [](double seconds, int ordinal, const std::vector<std::pair<std::string, Values>>& calls) {
        std::vector<std::pair<PlanFactory, Attributes>> plans;
        for (const auto& [family, values] : calls)
          plans.emplace_back(kFamilies.at(family).factory, Attributes(values));
        BuildPlans(seconds, Device::Get(ordinal), plans);
      },
      WithoutGil());
  module.def(
      "check_convolution",
      [](Plan& plan, Values values, uintptr_t memory) {
        return CheckConvolution(plan, Attributes(std::move(values)), memory);
      },
      WithoutGil());
  module.def("mark_checked", OnValues(MarkChecked));
  module.def("check_bytes", [](const Plan& plan, Values values) {
    return CheckBytes(plan, Attributes(std::move(values)));
  });
}

void BindMemory(nb::module_& module) {
  nb::class_<DeviceMemory>(module, "DeviceMemory")
      .def(
          "__init__",
          [](DeviceMemory* memory, int ordinal, size_t bytes) {
            new (memory) DeviceMemory(Device::Get(ordinal), bytes);
          },
          WithoutGil())
      .def_prop_ro("address", &DeviceMemory::address);
  module.def("free_bytes", [](int ordinal) { return FreeBytes(Device::Get(ordinal)); });
  module.def(
      "set_bytes",
      [](int ordinal, uintptr_t address, size_t count, uint8_t value) {
        SetBytes(Device::Get(ordinal), address, count, value);
      },
      WithoutGil());
  module.def(
      "copy_bytes",
      [](int ordinal, uintptr_t to, uintptr_t from, size_t count) {
        CopyBytes(Device::Get(ordinal), to, from, count);
      },
      WithoutGil());
  module.def("write_bytes", [](int ordinal, uintptr_t address, nb::bytes data) {
    WriteBytes(Device::Get(ordinal), address, data.size(), data.data());
  });
  module.def("read_doubles", [](int ordinal, uintptr_t address, size_t count) {
    return ReadDoubles(Device::Get(ordinal), address, count);
  });
}

void BindLaunches(nb::module_& module) {
  nb::class_<Stage>(module, "Stage")
      .def_ro("function", &Stage::function)
      .def_ro("blocks", &Stage::blocks)
      .def_ro("scalars", &Stage::scalars)
      .def_ro("shared_bytes", &Stage::shared_bytes);
  nb::class_<Launch>(module, "Launch")
      .def_ro("stages", &Launch::stages)
      .def_ro("workspace_bytes", &Launch::workspace_bytes)
      .def_ro("threads", &Launch::threads)
      .def_ro("sizes", &Launch::sizes)
      .def_prop_ro("shared_bytes", &Launch::shared_bytes);
  module.def("describe_launch", OnValues(DescribeLaunch));
  module.attr("DEFAULT_THREADS") = kDefaultThreads;
  module.attr("MOST_ROUNDS") = Rounds::kMost;
}

void BindPointwise(nb::module_& module) {
  std::vector<std::pair<std::string, int>> primitives;
  for (const Primitive& row : kPrimitives) primitives.emplace_back(row.name, row.arity);
  module.attr("POINTWISE_PRIMITIVES") = primitives;
  module.attr("POINTWISE_TYPES") =
      std::vector<std::string>(std::begin(kPointwiseTypes), std::end(kPointwiseTypes));
  module.attr("MOST_POINTWISE_STEPS") = kMostPointwiseSteps;
  module.attr("MOST_POINTWISE_OPERANDS") = kMostPointwiseOperands;
  module.attr("MOST_POINTWISE_EXTRAS") = kMostPointwiseExtras;
}

void BindCompiledCode(nb::module_& module) {
  module.def("set_usable_cores", SetUsableCores);
  module.def("kernel_source", OnValues(KernelSource));
  module.def("kernel_key", OnValues(KernelKey));
  module.def("plan_key", OnValues(ConvolutionKey));
  module.def(
      "compile_kernel",
      [](Values values, int architecture) {
        KernelCode(Attributes(std::move(values)), architecture);
      },
      WithoutGil());
  module.def(
      "compile_kernels",
      [](const std::vector<Values>& kernels, int architecture, double seconds) {
        return CompileKernels(std::vector<Attributes>(kernels.begin(), kernels.end()), architecture,
                              seconds);
      },
      WithoutGil());
  module.def(
      "compile_kernels_later",
      [](const std::vector<Values>& kernels, int architecture, double seconds) {
        CompileKernelsLater({kernels.begin(), kernels.end()}, architecture, seconds);
      },
      WithoutGil());
  module.def(
      "stop_compiling",
      [] {
        AbandonKernels();
        WaitForBackground();
      },
      WithoutGil());
  module.def("find_code", [](const std::string& key) -> std::optional<nb::bytes> {
    const auto code = FindCode(key);
    if (!code) return std::nullopt;
    return nb::bytes(code->data(), code->size());
  });
  module.def("keep_code", [](const std::string& key, nb::bytes code) {
    KeepCode(key, std::string(code.c_str(), code.size()));
  });
}

}  // namespace
}  // namespace jco

NB_MODULE(_extension, module) {
  // Objects still alive at exit are left alone on purpose; see StopDestroyingPlans.
  nanobind::set_leak_warnings(false);
  nanobind::exception<jco::Failure> failure(module, "CudnnError", PyExc_RuntimeError);
  nanobind::exception<jco::OutOfMemory>(module, "OutOfMemoryError", failure);
  nanobind::exception<jco::BrokenLibrary>(module, "BrokenLibraryError", failure);
  jco::BindHandlers(module);
  jco::BindLibraries(module);
  jco::BindTuning(module);
  jco::BindMemory(module);
  jco::BindLaunches(module);
  jco::BindPointwise(module);
  jco::BindCompiledCode(module);
}
