#include <bit>

#include "jit/constants.h"
#include "jit/launch.h"
#include "kernels/common/rounds.h"

namespace jco {
namespace {

constexpr int64_t kSamplingThreads = 256;

// The constants of points.cuh.
struct Sampling {
  Sampling(Constants& constants, int64_t batch)
      : image(constants.Axes("IMAGE")),
        output(constants.Axes("OUTPUT")),
        rank(constants.Number("RANK", 2, 3)),
        channels(constants.Number("CHANNELS", 1, kLongest)),
        channels_last(constants.Number("CHANNELS_LAST", 0, 1)),
        is_nearest(constants.Number("NEAREST", 0, 1)),
        has_wide_index(constants.Word("INDEX") == "int64"),
        x(constants.Word("ELEMENT"), {batch, channels, Product(image)}),
        grid(constants.Word("GRID"), {batch, Product(output), rank}),
        y(x.dtype, {batch, channels, Product(output)}) {
    constants.Number("PADDING", 0, 2);
    constants.Number("ALIGNED", 0, 1);
    Require(x.dtype.find("float") != std::string::npos, "ELEMENT must be a float");
    Require(grid.dtype == x.dtype || (grid.dtype == "float32" && x.element_bytes == 2),
            "GRID must be the type of ELEMENT, or of its sums");
    Require(rank == 3 || image[0] * output[0] == 1, "RANK 2 has no depth");
    const Integers tile = constants.Axes("TILE", 1, kSamplingThreads);
    for (size_t axis = 0; axis < 3; ++axis)
      tiled_plane = Product({tiled_plane, RoundUp(output[axis], tile[axis])});
  }

  int64_t Indexed(const Integers& factors) const {
    const int64_t count = Product(factors);
    Require(has_wide_index || count <= kMostIndexed, "its threads or sums outgrow the INDEX");
    return count;
  }

  const Integers image, output;
  const int64_t rank, channels;
  const bool channels_last, is_nearest, has_wide_index;
  const Slice x, grid, y;
  int64_t tiled_plane = 1;
};

}  // namespace

Launch GridSampleLaunch(Constants& constants, const Attributes& attributes) {
  const int64_t batch = BoundedList(attributes, "scalars", 1, 1, kMostInteger)[0];
  const Sampling of(constants, batch);
  const int64_t team = constants.Number("TEAM", 1, 32);
  Require(std::has_single_bit(Narrow<uint64_t>(team)), "TEAM must be a power of two");
  const bool backward = constants.Number("BACKWARD", 0, 1);
  Require(!(backward && of.is_nearest), "the NEAREST element has no gradient by the grid");
  const int64_t blocks = BlocksFor(of.Indexed({batch, of.tiled_plane, team}), kSamplingThreads);
  return {
      backward ? Signature{{of.x, of.grid, of.y}, {of.grid}} : Signature{{of.x, of.grid}, {of.y}},
      {{"grid_sample", blocks, {batch}}},
      0,
      kSamplingThreads};
}

Launch GridSampleImageGradientLaunch(Constants& constants, const Attributes& attributes) {
  constexpr int64_t kSumsAThread = 8, kChannelsAThread = 8, kMostBytesAPoint = 96;
  const Rounds rounds(attributes);
  const Sampling of(constants, rounds.items);
  const int64_t group = constants.Number("GROUP", 1, of.channels_last ? kLongest : 32);
  Require(!of.channels_last || group == of.channels, "channels that are last must be one GROUP");
  const bool is_deterministic = constants.Number("DETERMINISTIC", 0, 1);
  const bool is_paired = constants.Number("PAIRED", 0, 1);
  Require(!is_paired || !(is_deterministic || of.is_nearest || of.x.element_bytes == 8),
          "only plain f32 sums over several corners can be PAIRED");
  const bool has_workspace =
      is_deterministic || is_paired || of.x.element_bytes == 2 || (!of.channels_last && group > 1);
  // The threads of a point: so many across the channels, for one or both of its sides.
  const int64_t across = Lesser(group, 32), sides = !of.is_nearest && group <= 4 ? 2 : 1;
  constants.Define("HAS_WORKSPACE", has_workspace);
  constants.Define("ACROSS", across);
  constants.Define("SIDES", sides);
  // A block takes so many points that each thread adds about kChannelsAThread cotangents.
  const int64_t passes = CeilDiv(of.channels, across);
  const int64_t turns = CeilDiv(kChannelsAThread, passes);
  const int64_t points = Lesser(turns * kSamplingThreads / (across * sides), kSamplingThreads);
  constants.Define("POINTS", points);

  const int64_t sums = Product({RoundUp(of.channels, group), Product(of.image), 1 + is_paired});
  const int64_t number_bytes = Greater(of.x.element_bytes, 4);
  const int64_t sum_bytes = is_deterministic ? 8 + 2 * number_bytes : number_bytes;
  const int64_t bytes = Product({of.Indexed({rounds.size, sums}), sum_bytes});
  Launch launch{{{of.y, of.grid}, {of.x}}, {}, has_workspace ? bytes : 0, kSamplingThreads};
  rounds.ForEach([&](int64_t first, int64_t count) {
    const auto add = [&](const char* function, int64_t blocks, int64_t shared_bytes = 0) {
      launch.stages.push_back({function, blocks, {first, count}, shared_bytes});
    };
    const int64_t of_points =
        Lesser(CeilDiv(of.Indexed({count, of.tiled_plane}), points), kMostBlocks);
    const int64_t of_sums = BlocksFor(CeilDiv(count * sums, kSumsAThread), kSamplingThreads);
    add("clear_sums", of_sums);
    if (is_deterministic) add("measure_terms", of_points, points * kMostBytesAPoint);
    add("add_terms", of_points, points * kMostBytesAPoint);
    if (has_workspace) add("store_sums", of_sums);
  });
  return launch;
}

}  // namespace jco
