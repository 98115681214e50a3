// What calls to cuDNN must satisfy. It stays within the tensors that are described to it.
#include "cudnn/signatures.h"

namespace jco {
namespace {

constexpr int64_t kLongest = int64_t{1} << 60;  // Leaves room to add a few.

// Sizes as batch, channels, and two or three spatial axes.
struct Windows {
  explicit Windows(const Attributes& attributes)
      : image(attributes.List("image")), rank(image.size() == 5 ? 3 : 2) {
    BoundedList(attributes, "image", rank + 2, 1, kLongest);
    output = BoundedList(attributes, "output", rank + 2, 1, kLongest);
    stride = BoundedList(attributes, "stride", rank, 1, kLongest);
    Require(image[0] == output[0], "image and output differ in their batch");
  }

  void RequireOutput(size_t axis, int64_t span, int64_t padding) const {
    const int64_t room = image[axis + 2] + padding - span;
    Require(room >= 0 && output[axis + 2] == room / stride[axis] + 1,
            "output does not follow from the image, window, stride and padding");
  }

  const Integers image;
  const size_t rank;
  Integers output, stride;
};

Signature AllOfOneShape(const Attributes& attributes, size_t gradient_operands) {
  const Slice slice(attributes.Text("dtype"), BoundedList(attributes, "shape", 4, 1, kLongest));
  return {std::vector(attributes.Flag("gradient") ? gradient_operands : 1, slice), {slice}};
}

}  // namespace

Signature ConvolutionSignature(const Attributes& attributes) {
  const Windows windows(attributes);
  const Integers sizes = BoundedList(attributes, "filter", windows.rank + 2, 1, kLongest);
  const Integers dilation = BoundedList(attributes, "dilation", windows.rank, 1, kLongest);
  const Integers low = BoundedList(attributes, "low", windows.rank, 0, kLongest);
  const Integers high = BoundedList(attributes, "high", windows.rank, 0, kLongest);
  for (size_t axis = 0; axis < windows.rank; ++axis) {
    const int64_t span = Product({sizes[axis + 2], dilation[axis]}) - dilation[axis] + 1;
    windows.RequireOutput(axis, span, low[axis] + high[axis]);
  }
  const int64_t channels = windows.image[1], features = windows.output[1];
  Require(channels % sizes[1] == 0 && features == sizes[0] && features % (channels / sizes[1]) == 0,
          "filter does not tie the image's channels to the output's");

  const Slice image(attributes.Text("dtype"), windows.image), filter(image.dtype, sizes);
  const Slice output(attributes.Text("result_dtype"), windows.output);
  auto signature =
      attributes.Lookup<Signature>("kind", {{"forward", {{image, filter}, {output}}},
                                            {"input_gradient", {{output, filter}, {image}}},
                                            {"kernel_gradient", {{image, output}, {filter}}}});
  if (attributes.Flag("bias")) signature.operands.emplace_back(output.dtype, Integers{features});
  if (attributes.Flag("residual")) signature.operands.push_back(output);
  Require(attributes.Text("kind") == "forward" ||
              (signature.operands.size() == 2 && !attributes.Has("activation")),
          "only a forward convolution has a bias, residual or activation");
  signature.alignment = attributes.Integer("alignment");
  Require(signature.alignment > 0 && kBufferAlignment % signature.alignment == 0,
          "alignment must divide " + std::to_string(kBufferAlignment));
  return signature;
}

Signature PoolingSignature(const Attributes& attributes) {
  const Windows windows(attributes);
  const Integers window = BoundedList(attributes, "window", windows.rank, 1, kLongest);
  const Integers padding = BoundedList(attributes, "padding", windows.rank, 0, kLongest);
  for (size_t axis = 0; axis < windows.rank; ++axis) {
    windows.RequireOutput(axis, window[axis], 2 * padding[axis]);
  }
  Require(windows.image[1] == windows.output[1], "image and output differ in their channels");

  const Slice image(attributes.Text("dtype"), windows.image), output(image.dtype, windows.output);
  if (!attributes.Flag("gradient")) return {{image}, {output}};
  if (attributes.Text("mode") == "max") return {{image, output, output}, {image}};
  return {{output}, {image}};
}

Signature LrnSignature(const Attributes& attributes) { return AllOfOneShape(attributes, 3); }

Signature SameShapeSignature(const Attributes& attributes) { return AllOfOneShape(attributes, 2); }

}  // namespace jco
