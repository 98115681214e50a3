#include "kernels/convolution/programs.h"
#include "kernels/convolution/wgmma/layout.h"

namespace jco {
namespace {

constexpr int64_t kLongestWgmmaAxis = 1 << 20, kMostWgmmaTaps = 512, kMostWgmmaStride = 4;
constexpr int64_t kMostWgmmaSharedBytes = 1 << 18;  // What a descriptor can address.
constexpr int64_t kMostSummedProducts = 1 << 24;    // See range.cuh.

Pointwise ProgramOf(const Attributes& attributes, const std::string& name) {
  return attributes.Has(name) ? Pointwise::Decode(attributes.List(name)) : Pointwise();
}

int64_t FullOperandBytes(const Pointwise& program) {
  int64_t bytes = 0;
  for (const auto& [extent, dtype] : program.operands) {
    if (extent == Extent::kFull) bytes += Slice(dtype, {1}).element_bytes;
  }
  return bytes;
}

struct Wgmma : Convolution {
  Wgmma(Constants& constants, const Attributes& attributes)
      : Convolution(constants),
        shares(constants.Axes("SHARES", 0, 1)),
        strip(constants.Number("STRIP", 1, kLongestWgmmaAxis)),
        pads_with_zeros(PaddingMode(constants) == 0) {
    RequireTensorCoreType();
    Require(attributes.Text("INDEX") == "int32", "wgmma takes tensors under 2^30 elements");
    Require(widths[0] == 1 && widths[1] % 8 == 0 && widths[2] % 8 == 0,
            "wgmma takes one group, whose widths are multiples of 8");
    Require(Product(window) <= kMostWgmmaTaps, "the window has too many taps");
    for (size_t i = 0; i < 3; ++i) {
      const int64_t longest =
          std::max({image[i], output[i], std::abs(low[i]), window[i] * dilation[i]});
      Require(longest <= kLongestWgmmaAxis && stride[i] <= kMostWgmmaStride,
              "an axis or a stride is too long for wgmma");
    }
  }

  TapAxis Axis(size_t i) const {
    return {backward,
            Narrow<int>(image[i]),
            Narrow<int>(output[i]),
            Narrow<int>(window[i]),
            Narrow<int>(stride[i]),
            Narrow<int>(dilation[i]),
            Narrow<int>(low[i]),
            i > 0 && shares[i]};
  }

  // Where each sample has its own operands or sums, no thread's neighbouring slots may be of two.
  SlotLayout Slots(Constants& constants, const Attributes& attributes, bool sums_by_sample) const {
    const auto by_sample = [&](const std::string& name) {
      return ProgramOf(attributes, name).operands_of(Extent::kSample);
    };
    const int64_t sample_step = sums_by_sample || by_sample("EPILOGUE") ? kSegmentSlots
                                : by_sample("PROLOGUE") || by_sample("OUTPUT_PROLOGUE") ? kAtomRows
                                                                                        : 1;
    constants.Define("SAMPLE_STEP", sample_step);
    const TapAxis height = Axis(1), width = Axis(2);
    const int64_t columns =
        CeilDiv(width.members, strip) * (std::min<int64_t>(strip, width.members) + width.Border(0));
    const int64_t plane = Product({height.members + height.Border(0), columns});
    Require(Product({batch, Product({Axis(0).members, plane}) + kSegmentSlots}) <= kMostIndexed,
            "wgmma takes under 2^30 slots");
    return {Axis(0), height, width, batch, strip, pads_with_zeros, sample_step};
  }

  const Integers shares;
  const int64_t strip;
  const bool pads_with_zeros;
};

}  // namespace

Launch WgmmaLaunch(Constants& constants, const Attributes& attributes) {
  const Wgmma of(constants, attributes);
  const GatherPrograms programs(of, constants);
  const bool by_sample = programs.sums.bytes && programs.sums.are_by_sample;
  const SlotLayout slots = of.Slots(constants, attributes, by_sample);
  const int64_t columns = constants.Number("COLUMNS", kSegmentSlots, 256);
  Require(columns % kSegmentSlots == 0, "COLUMNS must be a multiple of 64");
  const int64_t sources = of.widths[of.backward ? 2 : 1], results = of.widths[of.backward ? 1 : 2];
  Require(sources * Product(of.window) <= kMostSummedProducts, "a sum has too many products");
  const Pointwise epilogue = ProgramOf(attributes, "EPILOGUE");
  const int64_t operand_stages = constants.Number("OPERAND_STAGES", 0, of.channels_last * 2);
  Require(!operand_stages ||
              !std::ranges::count(epilogue.operands, "float64", &Pointwise::Tensor::dtype),
          "OPERAND_STAGES hold no f64");
  constants.Define("EPILOGUE_BYTES", FullOperandBytes(epilogue));
  const WgmmaLayout layout(
      slots, of.x.element_bytes == 4, Product(of.window), sources, results,
      constants.Number("BLOCKS", 1, 2), columns, constants.Number("STAGES", 2, 4),
      constants.Number("FILTER_STAGES", 2, 18), operand_stages * FullOperandBytes(epilogue));
  Require(layout.shared_bytes <= kMostWgmmaSharedBytes, "the halo is too large for shared memory");
  const int64_t items = Product({layout.tiles, layout.blocks});
  Require(items <= kMostIndexed, "there are too many tiles");
  const int64_t blocks = BoundedList(attributes, "scalars", 1, 1, kMostBlocks)[0];
  Launch launch{programs.signature,
                {{"wgmma_pack", layout.rows / 8 * (of.x.element_bytes / 2)},
                 {"wgmma", std::min(blocks, items), {}, layout.shared_bytes}},
                layout.sums,
                layout.kThreads};
  launch.sizes = {{"items", items},
                  {"halo_rows", layout.halo_rows},
                  {"stage_bytes", layout.stage_bytes},
                  {"filter_stage_bytes", kFilterStageBytes}};
  const int64_t runs = by_sample ? slots.sample / kSegmentSlots : CeilDiv(slots.total, columns);
  return programs.WithSums(launch, runs * (of.backward ? Product(of.stride) : 1));
}

Launch WgmmaGradientLaunch(Constants& constants, const Attributes& attributes) {
  const Wgmma of(constants, attributes);
  const int64_t tile = constants.Number("TILE", 64, 256), runs = constants.Number("RUNS", 1, 3);
  const int64_t channel_blocks = constants.Number("CHANNEL_BLOCKS", 1, 3);
  Require(tile % 64 == 0, "TILE must be a multiple of 64");
  Require(channel_blocks == 1 || channel_blocks == runs, "CHANNEL_BLOCKS must be 1 or RUNS");
  const bool is_staged = constants.Number("STAGED", 0, of.channels_last);
  const auto staged_bytes = [&](const std::string& program, const std::string& name) {
    const int64_t bytes =
        is_staged * (of.x.element_bytes + FullOperandBytes(ProgramOf(attributes, program)));
    constants.Define(name, bytes);
    return bytes;
  };
  const WgmmaGradientLayout layout(
      of.Slots(constants, attributes, false), of.Axis(0), of.Axis(1), of.Axis(2), of.widths[1],
      of.widths[2], tile, runs, channel_blocks, constants.Number("FEATURE_BLOCKS", 1, 3),
      staged_bytes("PROLOGUE", "IMAGE_BYTES"), staged_bytes("OUTPUT_PROLOGUE", "OUTPUT_BYTES"));
  Require(layout.shared_bytes <= kMostWgmmaSharedBytes,
          "the tiles are too large for shared memory");
  Launch launch = of.SplitSum(attributes, {"wgmma_gradient", layout.units, {}, layout.shared_bytes},
                              WithChannelSums(of, constants), layout.kThreads);
  launch.stages[1].function = "wgmma_add";
  launch.stages[1].blocks = CeilDiv(launch.stages[1].blocks, 4);
  const int64_t splits = launch.stages[0].scalars[0], tiles = CeilDiv(layout.tiles, splits);
  Require(splits <= layout.tiles, "there are more splits than tiles");
  Require(tiles * tile <= kMostSummedProducts, "a block has too many slots to sum");
  // Each block lists the tiles that it defers.
  const int64_t listed = Product({layout.units, layout.tiles});
  Require(listed <= kMostIndexed, "there are too many tiles");
  launch.workspace_bytes += 4 * listed;
  launch.sizes = {
      {"units", layout.units}, {"tiles", layout.tiles}, {"halo_rows", layout.halo_rows}};
  return launch;
}

}  // namespace jco
