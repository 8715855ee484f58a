#include "plan/selection.h"

#include "base/errors.h"

namespace h5fast {

void Request::normalise() {
  require(std::ssize(axes) == index->rank(), "a selection needs one entry for each axis");
  require(byte_offset >= 0 && byte_count > 0 && byte_count <= index->item_size - byte_offset,
          "the bytes wanted lie outside the element");
  const char* const kOutside = "a selection lies outside the array";
  const char* const kMisfit = "a selection does not fit its output";
  for (size_t k = 0; k < axes.size(); ++k) {
    Axis& axis = axes[k];
    const int64_t length = index->shape[k];
    if (!axis.is_range) {
      for (const Run& run : axis.runs) {
        require(run.start >= 0 && run.count >= 0 && run.count <= length - run.start, kOutside);
        require(run.place >= 0 && run.count <= axis.out_length - run.place, kMisfit);
      }
      continue;
    }
    require(axis.count == axis.out_length && axis.count >= 0, kMisfit);
    if (axis.count <= 1) axis.step = 1;
    if (axis.count == 0) continue;
    const int64_t span = checked_product(axis.count - 1, axis.step);
    require(axis.step != 0 && axis.start >= 0 && axis.start < length && span >= -axis.start &&
                span < length - axis.start,
            kOutside);
    if (axis.step < 0) {
      out += (axis.count - 1) * axis.out_stride;
      axis.start += span;
      axis.step = -axis.step;
      axis.out_stride = -axis.out_stride;
    }
  }
}

}  // namespace h5fast
