#include "checkpoint/tools/contents.h"

namespace zrun::tools {

Contents::Contents(const proto::Manifest& manifest) {
  for (const proto::TensorRecord& tensor : manifest.tensors()) {
    tensors.push_back({tensor.name(), Shape(tensor.shape().begin(), tensor.shape().end())});
    parameters += tensors.back().elements();
  }
  has_moments = !manifest.weights_only();
  is_deepspeed = manifest.run().zrun_version().empty();
  if (is_deepspeed) {
    has_master = std::ranges::none_of(manifest.run().settings(), [](const proto::Setting& setting) {
      return setting.name() == "bf16" && setting.value() == "false";
    });
    weight_type = has_master ? DType::bf16 : DType::f32;
  }
  for (const proto::FileRecord& file : manifest.files()) {
    for (const proto::Extent& extent : file.extents()) {
      const proto::TensorPart& part = extent.part();
      const DType type = type_of(part).value_or(DType::f32);
      if (part.field() == proto::TensorPart::WEIGHTS) weight_type = type;
      if (part.field() == proto::TensorPart::EXP_AVG) moment_type = type;
      if (part.field() == proto::TensorPart::MASTER) has_master = true;
    }
  }
}

}  // namespace zrun::tools
