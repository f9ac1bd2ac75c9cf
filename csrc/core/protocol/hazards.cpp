#include "core/protocol/hazards.h"

#include <algorithm>
#include <bit>

#include "core/memory/overlap.h"

namespace pgsdk {
namespace {

uint64_t layout_of(const Array& array) {
  uint64_t digest = 0;
  for (size_t d = 0; d < array.strides.size(); ++d) {
    for (const int64_t value : {array.shape[d], array.strides[d] * array.dtype.size}) {
      digest = std::rotl(digest + value + 1, 29) * 0x9e3779b97f4a7c15ULL;
    }
  }
  return digest;
}

bool covers(const Access& outer, const Access& inner) {
  if (outer.array->contiguous()) return outer.begin <= inner.begin && inner.end <= outer.end;
  return outer.begin == inner.begin && outer.end == inner.end &&
         layout_of(*outer.array) == layout_of(*inner.array);
}

}  // namespace

Access::Access(const Array& array, bool written)
    : array(&array),
      begin(reinterpret_cast<uintptr_t>(array.data)),
      end(begin + bytes_spanned(array)),
      written(written) {}

bool conflict(const Access& first, const Access& second) {
  if (first.end <= second.begin || second.end <= first.begin) return false;
  if (!first.written && !second.written) return false;
  return first.written ? share_a_byte(*first.array, *second.array)
                       : share_a_byte(*second.array, *first.array);
}

std::shared_ptr<Hazards::Use> Hazards::add(Operation& operation, bool collective,
                                           std::span<const Access> accesses) {
  auto use = std::make_shared<Use>(*this, operation);
  use->entries_.reserve(accesses.size());
  const uint8_t type = collective ? kCollective : 0;
  for (const Access& access : accesses) {
    const Key key{static_cast<uint8_t>(type + (access.written ? kWrites : 0)),
                  static_cast<uint8_t>(std::bit_width(access.end - access.begin)), access.begin,
                  access.end, layout_of(*access.array)};
    // This is allocated first, so that no view is left without a user.
    Users added{{use.get(), access}};
    const auto view = views_.try_emplace(key).first;
    use->entries_.emplace_back(view, added.begin());
    view->second.splice(view->second.end(), added);
    length_bits_[key.kind] |= uint64_t{1} << key.length_bits;
  }
  return use;
}

template <typename Visit>
void Hazards::each_view_near(const Access& access, uint8_t kind, const Visit& visit) const {
  for (uint64_t rest = length_bits_[kind]; rest != 0; rest &= rest - 1) {
    const auto bits = static_cast<uint8_t>(std::countr_zero(rest));
    const uintptr_t reach = std::min(access.begin, uintptr_t{1} << bits);
    const Key last{kind, bits, access.end, 0, 0};
    for (auto view = views_.lower_bound({kind, bits, access.begin - reach, 0, 0});
         view != views_.end() && view->first < last; ++view) {
      visit(view->second);
    }
  }
}

Hazards::Uses Hazards::conflicts(std::span<const Access> accesses, bool with_collectives) const {
  Uses found;
  for (const Access& access : accesses) {
    const uint8_t last = with_collectives ? kCollective + kWrites : kWrites;
    for (uint8_t kind = 0; kind <= last; ++kind) {
      if (!access.written && (kind & kWrites) == 0) continue;
      each_view_near(access, kind, [&](const Users& users) {
        if (!conflict(access, users.back().access)) return;
        for (auto user = kind == 0 ? users.begin() : std::prev(users.end()); user != users.end();
             ++user) {
          found.push_back(user->use->shared_from_this());
        }
      });
    }
  }
  return found;
}

void Hazards::forget_overwritten(std::span<const Access> accesses) {
  std::vector<Use*> forgotten;
  for (const Access& access : accesses) {
    if (!access.written) continue;
    each_view_near(access, 0, [&](const Users& users) {
      if (!covers(access, users.back().access)) return;
      for (const User& user : users) {
        if (user.use->entries_.size() == 1) forgotten.push_back(user.use);
      }
    });
  }
  for (Use* use : forgotten) use->leave_index();
}

void Hazards::Use::leave_index() noexcept {
  for (const auto& [view, user] : entries_) {
    view->second.erase(user);
    if (view->second.empty()) index_->views_.erase(view);
  }
  entries_.clear();
}

void Hazards::Use::release() noexcept {
  if (index_ == nullptr) return;
  leave_index();
  if (--index_->uses_ == 0) index_->length_bits_ = {};
  index_ = nullptr;
}

bool Hazards::Use::is_free_to_start() {
  while (!earlier.empty() && earlier.back()->index_ == nullptr) {
    const std::shared_ptr<Use> released = std::move(earlier.back());
    earlier.pop_back();
    // A recv that was withdrawn may not have had its turn.
    earlier.insert(earlier.end(), released->earlier.begin(), released->earlier.end());
  }
  return earlier.empty();
}

}  // namespace pgsdk
