#include "kernels/list.h"

namespace jco {

LaunchReader BandedLaunch, BandedGradientLaunch, ChannelSumsLaunch, CheckLaunch, CompareLaunch,
    DirectLaunch, DirectGradientLaunch, FillLaunch, GridSampleLaunch, GridSampleImageGradientLaunch,
    InterpolationLaunch, NanRepairLaunch, PoolingLaunch, RowNormLaunch, SeparablePoolingLaunch,
    SoftmaxLaunch, TensorCoreLaunch, TensorCoreGradientLaunch, WgmmaLaunch, WgmmaGradientLaunch;

// Stored programs hold these names, so none can be changed or removed.
const std::map<std::string, Kernel>& Kernels() {
  static const auto& kernels = *new std::map<std::string, Kernel>{
      {"banded", {"convolution/banded/banded.cu", BandedLaunch}},
      {"banded_gradient", {"convolution/banded/banded_gradient.cu", BandedGradientLaunch}},
      {"channel_sums", {"norm/channel_sums.cu", ChannelSumsLaunch}},
      {"check", {"convolution/check.cu", CheckLaunch}},
      {"compare", {"tuning/compare.cu", CompareLaunch}},
      {"direct", {"convolution/direct/direct.cu", DirectLaunch}},
      {"direct_gradient", {"convolution/direct/direct_gradient.cu", DirectGradientLaunch}},
      {"fill", {"tuning/fill.cu", FillLaunch}},
      {"grid_sample", {"grid_sample/grid_sample.cu", GridSampleLaunch}},
      {"grid_sample_image_gradient",
       {"grid_sample/image_gradient.cu", GridSampleImageGradientLaunch}},
      {"interpolation", {"interpolation/interpolation.cu", InterpolationLaunch}},
      {"mend", {"convolution/nan_repair.cu", NanRepairLaunch}},
      {"pooling", {"pooling/pooling.cu", PoolingLaunch}},
      {"row_norm", {"norm/row_norm.cu", RowNormLaunch}},
      {"separable_pooling", {"pooling/separable.cu", SeparablePoolingLaunch}},
      {"softmax", {"softmax/softmax.cu", SoftmaxLaunch}},
      {"tensor_core", {"convolution/mma/tensor_core.cu", TensorCoreLaunch}},
      {"tensor_core_gradient",
       {"convolution/mma/tensor_core_gradient.cu", TensorCoreGradientLaunch}},
      {"wgmma", {"convolution/wgmma/wgmma.cu", WgmmaLaunch, true}},
      {"wgmma_gradient", {"convolution/wgmma/wgmma_gradient.cu", WgmmaGradientLaunch, true}}};
  return kernels;
}

}  // namespace jco
