// Cuts up the pass that sums the gradient of the scores into that of a bias.
//
// Tiles of scores have five coordinates: outer, batch, head, query and key. The gradient keeps some
// and sums over the others. A work item is one tile of the gradient, or a split of it. Its members
// are the tiles of scores that it adds up, on chip and in a fixed order.
#pragma once

#include "core/scheduler.h"

namespace fused_mha {

enum Dimension { kOuter, kBatch, kHead, kQuery, kKey, kDimensions };

struct BiasPartition {
  /// Along each dimension, one of the two is 1.
  int kept[kDimensions] = {1, 1, 1, 1, 1}, summed[kDimensions] = {1, 1, 1, 1, 1};
  int splits = 1;

  int units() const { return kept[kOuter] * kept[kBatch] * kept[kHead]; }
  int tiles() const { return units() * kept[kQuery] * kept[kKey]; }
  int members() const {
    return summed[kOuter] * summed[kBatch] * summed[kHead] * summed[kQuery] * summed[kKey];
  }
};

class BiasScheduler {
 public:
  /// Where a work item's sum belongs among `PartialSums`, in tiles.
  struct Target {
    int split, unit, row, column;
  };

  BiasScheduler() = default;

  explicit BiasScheduler(const BiasPartition& partition)
      : work_items_(partition.tiles() * partition.splits),
        members_(partition.members()),
        share_(cutlass::ceil_div(members_, partition.splits)),
        splits_(partition.splits) {
    for (int d = 0; d < kDimensions; ++d) {
      kept_[d] = partition.kept[d];
      summed_[d] = partition.summed[d];
    }
  }

  CUTLASS_HOST_DEVICE bool has(int index) const { return index < work_items_; }

  CUTLASS_HOST_DEVICE Target target(int index) const {
    Target to;
    to.unit = splits_.divmod(to.split,
                             kept_[kQuery].divmod(to.row, kept_[kKey].divmod(to.column, index)));
    return to;
  }

  /// Never empty.
  CUTLASS_HOST_DEVICE Span members(int index) const {
    const int first = target(index).split * share_;
    return {first, cutlass::const_min(first + share_, members_)};
  }

  /// A member is work with one step, or with none if all of it is hidden.
  template <int kRows, int kColumns>
  CUTLASS_HOST_DEVICE void find(const Scheduler& scheduler, int index, int member,
                                Work& work) const {
    Target to = target(index);
    int at[kDimensions] = {0, 0, 0, to.row, to.column};
    at[kOuter] = kept_[kBatch].divmod(at[kBatch], kept_[kHead].divmod(at[kHead], to.unit));
    for (int d = kDimensions - 1; d >= 0; --d) {
      int coordinate;
      member = summed_[d].divmod(coordinate, member);
      at[d] += coordinate;
    }
    const int item = at[kOuter] * kept_[kBatch].divisor * summed_[kBatch].divisor + at[kBatch];
    scheduler.describe(Owner::kQueries, item, at[kHead], at[kQuery] * kRows, work);
    const Span seen = work.visibility.seen_by_any(work.first_row, kRows);
    const int column = at[kKey] * kColumns;
    work.walk = {
        column, 0,
        cutlass::const_max(seen.begin, column) < cutlass::const_min(seen.end, column + kColumns)};
  }

 private:
  int work_items_ = 0, members_ = 0, share_ = 0;
  cutlass::FastDivmod splits_, kept_[kDimensions], summed_[kDimensions];
};

}  // namespace fused_mha
