#include "cli/zckpt/contents.h"

namespace zrun::tools {

Contents::Contents(const proto::Manifest& manifest) {
  for (const proto::TensorRecord& tensor : manifest.tensors()) {
    parameters += tensors.emplace_back(info_of(tensor)).elements();
  }
  has_moments = !manifest.weights_only();
  is_deepspeed = manifest.run().zrun_version().empty();
  if (is_deepspeed) {
    has_master = setting_of(manifest, "bf16") != "false";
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
