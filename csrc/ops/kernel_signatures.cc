// What calls to our kernels must satisfy. The kernels trust their constants and their grid.
#include <algorithm>
#include <numeric>
#include <set>

#include "ops/compiler.h"
#include "ops/signatures.h"

namespace jco {
namespace {

// Positions along an axis are ints, and a few are added up.
constexpr int64_t kLongest = (1 << 28) - 1;
// Elements, with an int32 INDEX. Half the range is kept for the overshoot of a grid's stride.
constexpr int64_t kMostIndexed = (1 << 30) - 1;
constexpr int64_t kMostUnrolled = 1 << 16;
constexpr int64_t kMostInteger = int64_t{1} << 62;
constexpr int64_t kWarps = kThreadsPerBlock / 32;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A call's upper-case attributes become macros, so each must be one that its kernel expects.
class Constants {
 public:
  explicit Constants(const Attributes& attributes) : attributes_(attributes) {}

  int64_t Number(const std::string& name, int64_t least = 1, int64_t most = kMostInteger) {
    const int64_t value = attributes_.Integer(Expect(name));
    Require(least <= value && value <= most,
            name + " must be from " + std::to_string(least) + " to " + std::to_string(most));
    return value;
  }
  bool Flag(const std::string& name) { return attributes_.Has(name) && Number(name, 0, 1); }
  Integers Axes(const std::string& name, int64_t least = 1, int64_t most = kLongest) {
    return BoundedList(attributes_, Expect(name), 3, least, most);
  }
  const std::string& Word(const std::string& name) { return attributes_.Text(Expect(name)); }

  void RequireNoOthers() const {
    for (const auto& [name, value] : attributes_.values()) {
      Require(!IsConstant(name) || expected_.contains(name), "unknown constant " + name);
    }
  }

 private:
  const std::string& Expect(const std::string& name) { return *expected_.insert(name).first; }

  const Attributes& attributes_;
  std::set<std::string> expected_;
};

// Each window's reach, from the start of the padding, must be a position too.
struct Windows {
  explicit Windows(Constants& constants, int64_t least_low)
      : image(constants.Axes("IMAGE")),
        output(constants.Axes("OUTPUT", 1, 4 * kLongest)),
        window(constants.Axes("WINDOW")),
        stride(constants.Axes("STRIDE")),
        dilation(constants.Axes("DILATION")),
        low(constants.Axes("LOW", least_low)) {
    for (size_t axis = 0; axis < 3; ++axis) {
      const int64_t reach = (output[axis] - 1) * stride[axis] + (window[axis] - 1) * dilation[axis];
      Require(reach <= 6 * kLongest, "the windows reach beyond 32-bit positions");
    }
  }

  const Integers image, output, window, stride, dilation, low;
};

Signature Pooling(Constants& constants, const Attributes&) {
  const Windows windows(constants, 0);
  const int64_t inner = constants.Number("INNER"), outer = constants.Number("OUTER");
  Require(inner % constants.Number("LANES") == 0, "LANES must divide INNER");
  constants.Axes("HIGH", 0);
  constants.Axes("TILE", 1, kMostUnrolled);
  constants.Number("DIVISOR", -kMostInteger);
  for (const char* name : {"ADAPTIVE", "COUNT_PADDING", "SELECTS_AS_LAX"}) constants.Flag(name);

  const Slice image(constants.Word("ELEMENT"), {outer, Product(windows.image), inner});
  const Slice output(image.dtype, {outer, Product(windows.output), inner});
  const Slice taps(constants.Word("TAP"), {output.elements});
  const std::string& reduction = constants.Word("REDUCTION");
  const bool backward = constants.Flag("BACKWARD");
  const bool takes_taps = constants.Flag("TAPS_IN"), gives_taps = constants.Flag("TAPS_OUT");
  Require(takes_taps == (reduction == "selection") && gives_taps == (reduction == "argmax") &&
              (takes_taps || reduction == "average" ||
               (!backward && (gives_taps || reduction == "maximum"))),
          "REDUCTION does not go with TAPS_IN, TAPS_OUT and BACKWARD");
  Signature signature{{backward ? output : image}, {backward ? image : output}};
  if (takes_taps) signature.operands.insert(signature.operands.begin(), taps);
  if (gives_taps) signature.results.push_back(taps);
  return signature;
}

Signature Softmax(Constants& constants, const Attributes&) {
  const int64_t inner = constants.Number("INNER");
  Require(inner % constants.Number("LANES") == 0, "LANES must divide INNER");
  constants.Flag("LOG");
  const Slice slice(
      constants.Word("ELEMENT"),
      {constants.Number("OUTER"), constants.Number("LENGTH", 1, kMostUnrolled), inner});
  return {std::vector(constants.Flag("BACKWARD") ? 2 : 1, slice), {slice}};
}

// What the direct, banded and mending kernels share.
struct Convolution : Windows {
  explicit Convolution(Constants& constants)
      : Windows(constants, -kLongest),
        batch(constants.Number("BATCH")),
        widths{constants.Number("GROUPS"), constants.Number("CHANNELS"),
               constants.Number("FEATURES")},
        backward(constants.Flag("BACKWARD")),
        channels_last(constants.Flag("CHANNELS_LAST")),
        x(constants.Word("ELEMENT"), {batch, widths[0], widths[1], Product(image)}),
        w(x.dtype, {Product(widths), Product(window)}),
        y(x.dtype, {batch, widths[0], widths[2], Product(output)}) {
    Require(w.elements <= kMostIndexed, "the filter must have under 2^30 elements");
  }

  Signature Gather() const { return {{backward ? y : x, w}, {backward ? x : y}}; }

  // For a kernel gradient of `blocks` blocks a partial sum.
  Signature SplitSum(const Attributes& attributes, int64_t blocks) const {
    const Integers scalars = BoundedList(attributes, "scalars", 2, 1, kMostBlocks);
    const int64_t splits = scalars[0], columns = scalars[1];
    Require(!backward, "a kernel gradient does not go BACKWARD");
    Require(kThreadsPerBlock % columns == 0, "the columns of a block must divide its threads");
    RequireBlocks(attributes, "threads", Product({blocks, splits}));
    RequireBlocks(attributes, "finish_threads", CeilDiv(w.elements, columns));
    const int64_t partials = Product({splits, w.elements});
    Require(partials <= kMostIndexed || attributes.Text("INDEX") == "int64",
            "the partial sums outgrow INDEX");
    Require(attributes.Integer("workspace") >= partials * std::max<int64_t>(w.element_bytes, 4),
            "workspace is smaller than the partial sums");
    return {{x, y}, {w}};
  }

  // For the kernels that take one piece of work a block, and do not stride over it.
  static void RequireBlocks(const Attributes& attributes, const std::string& name, int64_t blocks) {
    Require(blocks <= kMostBlocks && attributes.Integer(name) == blocks * kThreadsPerBlock,
            name + " does not match the kernel's " + std::to_string(blocks) + " blocks");
  }

  const int64_t batch;
  const Integers widths;  // Groups, and the channels and features of one.
  const bool backward, channels_last;
  const Slice x, w, y;
};

struct Direct : Convolution {
  explicit Direct(Constants& constants)
      : Convolution(constants),
        lanes(constants.Axes("LANES", 1, kMostUnrolled)),
        chunk(constants.Axes("CHUNK", 1, kMostUnrolled)),
        across(constants.Number("ACROSS")) {
    constants.Number("RESIDENT", 1, 32);
    const Integers tile = constants.Axes("TILE", 1, kMostUnrolled);
    for (size_t i = 0; i < 3; ++i) {
      Require(widths[i] % lanes[i] == 0, "LANES must divide GROUPS, CHANNELS and FEATURES");
      const int64_t ratio = backward ? stride[i] / std::gcd(stride[i], dilation[i]) : 1;
      Require(tile[i] % ratio == 0 && chunk[i] <= window[i] &&
                  (chunk[i] % ratio == 0 || chunk[i] == window[i]),
              "TILE and CHUNK do not suit the window and stride");
    }
    Require(lanes[0] == 1 || (channels_last && lanes[1] == widths[1] && lanes[2] == widths[2]),
            "only whole channels-last groups can share a thread");
  }

  int64_t Units(size_t i) const { return widths[i] / lanes[i]; }

  const Integers lanes, chunk;
  const int64_t across;
};

Signature DirectGather(Constants& constants, const Attributes&) {
  const Direct direct(constants);
  constants.Number("ALONG", 1, kThreadsPerBlock);
  Require(direct.Units(0) * direct.Units(direct.backward ? 1 : 2) % direct.across == 0,
          "ACROSS must divide the threads that share a tile");
  return direct.Gather();
}

Signature DirectGradient(Constants& constants, const Attributes& attributes) {
  const Direct direct(constants);
  Require(direct.across <= kThreadsPerBlock, "ACROSS must fit a block");
  int64_t blocks = CeilDiv(direct.Units(0) * direct.Units(1) * direct.Units(2), direct.across);
  for (size_t i = 0; i < 3; ++i) blocks *= CeilDiv(direct.window[i], direct.chunk[i]);
  return direct.SplitSum(attributes, blocks);
}

struct Banded : Convolution {
  explicit Banded(Constants& constants)
      : Convolution(constants),
        bands(constants.Number("BANDS")),
        blocks(constants.Number("BLOCKS", 1, kMostUnrolled)) {
    const Integers ones(3, 1);
    Require(x.element_bytes == 2 && !backward && !channels_last && widths[1] * widths[2] == 1 &&
                image[0] * output[0] * window[0] == 1 && stride == ones && dilation == ones,
            "the banded kernels filter single 16-bit planes, without stride or dilation");
    Require(kWarps % bands == 0, "BANDS must divide a block's warps");
  }

  const int64_t bands, blocks;
};

Signature BandedGather(Constants& constants, const Attributes& attributes) {
  const Banded banded(constants);
  const int64_t tiles = banded.batch * CeilDiv(banded.output[1], 16 * banded.bands) *
                        CeilDiv(banded.output[2], 8 * banded.blocks);
  Banded::RequireBlocks(attributes, "threads",
                        banded.widths[0] * CeilDiv(tiles, kWarps / banded.bands));
  return banded.Gather();
}

Signature BandedGradient(Constants& constants, const Attributes& attributes) {
  const Banded banded(constants);
  const int64_t rows = kWarps * constants.Number("ROWS", 1, kMostUnrolled);
  return banded.SplitSum(attributes, banded.widths[0] * CeilDiv(banded.window[1], rows));
}

Signature Mend(Constants& constants, const Attributes&) {
  const Convolution convolution(constants);
  constants.Number("THREADS_A_SAMPLE", 1, kMostBlocks);
  Signature signature = convolution.Gather();
  signature.operands.emplace_back("uint8", Integers{convolution.batch});
  signature.operands.push_back(signature.results[0]);
  return signature;
}

}  // namespace

Signature KernelSignature(const Attributes& attributes) {
  // The tuner's own kernels take their sizes as scalars, and no program may call them.
  using Reader = Signature (*)(Constants&, const Attributes&);
  const auto read = attributes.Lookup<Reader>("kernel", {{"banded", BandedGather},
                                                         {"banded_gradient", BandedGradient},
                                                         {"direct", DirectGather},
                                                         {"direct_gradient", DirectGradient},
                                                         {"mend", Mend},
                                                         {"pooling", Pooling},
                                                         {"softmax", Softmax}});
  Constants constants(attributes);
  Signature signature = read(constants, attributes);
  const std::string& index = constants.Word("INDEX");
  const auto is_small = [](const Slice& slice) { return slice.elements <= kMostIndexed; };
  Require(
      index == "int64" || (index == "int32" && std::ranges::all_of(signature.buffers(), is_small)),
      "INDEX must be int64, or int32 for tensors under 2^30 elements");
  Require(attributes.Integer("threads") > 0, "threads must be positive");
  constants.RequireNoOthers();
  return signature;
}

}  // namespace jco
