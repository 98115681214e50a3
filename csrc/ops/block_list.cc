// cuDNN's oldest engines seem to keep their numbers across versions and GPUs, so their faults are
// assumed to be everywhere. A needless block costs only speed.
#include "ops/block_list.h"

#include <algorithm>

#include "runtime/signature.h"

namespace jco {
namespace {

// Engine 78's fault may come from the dilation alone. Tuning has shown none up to this one.
constexpr int64_t kLongestTrustedDilation = 12;

bool Is(const Attributes& attributes, const char* kind) { return attributes.Text("kind") == kind; }

bool IsUneven(const Attributes& attributes) {
  return attributes.List("low") != attributes.List("high");
}

// On 9.19 they accept it, and then read outside the image.
bool MisreadsUnevenPadding(const Attributes& attributes, int64_t engine) {
  return Is(attributes, "kernel_gradient") && (engine == 1 || engine == 20) && IsUneven(attributes);
}

// On 9.19 these behave as FFT and Winograd engines do, without the notes that would say so.
bool IsUnmarkedTransform(const Attributes& attributes, int64_t engine) {
  if (Is(attributes, "kernel_gradient")) return engine == 4 || engine == 17;
  if (Is(attributes, "input_gradient")) return engine == 5;
  const bool is_fused =
      attributes.Flag("bias") || attributes.Flag("residual") || attributes.Has("activation");
  return engine == (is_fused ? 13 : 4);
}

// On 9.19 and an H100, engine 70 gets the kernel gradient of every such problem wrong. It copies
// its operands into the workspace, where the second presumably starts off its alignment.
bool HasRaggedCotangent(const Attributes& attributes) {
  const int64_t elements_in_128_bytes = attributes.Text("dtype") == "float32" ? 32 : 64;
  return !Is(attributes, "forward") && !attributes.Flag("channels_last") &&
         Product(attributes.List("output")) % elements_in_128_bytes != 0;
}

bool IsInputGradientDilatedBeyond(const Attributes& attributes, int64_t limit) {
  return Is(attributes, "input_gradient") &&
         std::ranges::any_of(attributes.List("dilation"), [=](int64_t n) { return n > limit; });
}

// On 9.19 and an H100, engine 78 disagrees with the others on a causal layer with dilation 64.
bool IsUnevenDilatedInputGradient(const Attributes& attributes) {
  return IsInputGradientDilatedBeyond(attributes, 1) && IsUneven(attributes);
}

// Which engines give wrong results on these is not known, so none is trusted. 2^30 elements of
// 16 bits are where byte offsets outgrow an int.
bool IsTooLargeVolume(const Attributes& attributes, int64_t version) {
  const Integers image = attributes.List("image");
  return version >= 90800 && version < 91500 && image.size() == 5 &&
         !attributes.Flag("channels_last") &&
         std::max(Product(image), Product(attributes.List("output"))) >= int64_t{1} << 30;
}

}  // namespace

bool IsUnusable(const Attributes& attributes, const Engine& engine, int64_t version,
                int architecture) {
  const bool misplaces =
      engine.id == 70 && Is(attributes, "kernel_gradient") && HasRaggedCotangent(attributes);
  const bool misreads = engine.id == 78 && IsUnevenDilatedInputGradient(attributes);
  const bool is_surveyed = version / 100 == 919 && architecture == 90;
  return (is_surveyed && (misplaces || misreads)) || MisreadsUnevenPadding(attributes, engine.id) ||
         IsTooLargeVolume(attributes, version);
}

bool IsBlocked(const Attributes& attributes, const Engine& engine, int64_t version,
               int architecture) {
  const bool unrepeatable =
      version == 92301 && architecture == 86 && Is(attributes, "forward") && engine.id == 5;
  // It turns a result of -inf into 0, which would hide an overflow from loss scaling.
  const bool hides_overflow = version / 100 == 919 && architecture == 90 && engine.id == 47 &&
                              Is(attributes, "forward") && attributes.Text("dtype") == "float16";
  const bool inexact =
      !attributes.Flag("allow_inexact") && IsUnmarkedTransform(attributes, engine.id);
  // The kin of engines 70 and 78, whatever their numbers.
  const bool is_suspect =
      engine.compiles_at_run_time &&
      (HasRaggedCotangent(attributes) || IsUnevenDilatedInputGradient(attributes) ||
       IsInputGradientDilatedBeyond(attributes, kLongestTrustedDilation));
  return unrepeatable || hides_overflow || inexact || is_suspect ||
         IsUnusable(attributes, engine, version, architecture);
}

}  // namespace jco
