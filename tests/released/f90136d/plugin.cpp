// A plug-in that uses every declaration in this release's csrc/pgsdk. It must go on compiling.
#include <string_view>
#include <type_traits>

#include "pgsdk/backend.h"
#include "pgsdk/pybind.h"

namespace {

using namespace pgsdk::plugin;

template <typename Expected, typename Actual>
constexpr bool kIs = std::is_same_v<Expected, std::remove_const_t<Actual>>;

static_assert(kIs<int, decltype(kAbiVersion)> && kAbiVersion >= 1);
static_assert(std::string_view(kCapsuleName).starts_with("pgsdk.backend/"));

// A plug-in may index a table with an operation.
static_assert(kIs<uint8_t, std::underlying_type_t<Op>>);
static_assert(Op::kSum == Op{0} && Op::kAvg == Op{1} && Op::kProduct == Op{2} &&
              Op::kMin == Op{3} && Op::kMax == Op{4} && Op::kBand == Op{5} && Op::kBor == Op{6} &&
              Op::kBxor == Op{7});

constexpr Buffer kBuffer{nullptr, 8, 2, "float32"};
static_assert(kBuffer.bytes == 8 && kBuffer.count == 2);
static_assert(kIs<std::byte*, decltype(Buffer::data)> && kIs<size_t, decltype(Buffer::bytes)> &&
              kIs<size_t, decltype(Buffer::count)> && kIs<const char*, decltype(Buffer::dtype)>);
static_assert(kIs<std::span<const Buffer>, Buffers>);

static_assert(kIs<Store, decltype(Context::store)> && kIs<int, decltype(Context::rank)> &&
              kIs<int, decltype(Context::size)> && kIs<double, decltype(Context::timeout)> &&
              kIs<std::map<std::string, std::string>, decltype(Context::options)> &&
              kIs<std::vector<int>, decltype(Context::parent_ranks)> &&
              kIs<std::string, decltype(Context::device)> &&
              kIs<std::string, decltype(Context::host)>);
static_assert(std::is_constructible_v<Store, pybind11::handle>);

static_assert(std::has_virtual_destructor_v<Backend> && !std::is_abstract_v<Backend>);

class Everything final : public Backend {
 public:
  explicit Everything(const Context& context) {
    context.store.set(std::string("key"), std::string("value"));
    static_assert(kIs<std::string, decltype(context.store.get(std::string("key")))>);
  }

  bool send(Buffer, int) override { return true; }
  bool recv(Buffer, int) override { return true; }
  bool allreduce(Buffer, Op) override { return true; }
  bool broadcast(Buffer, int) override { return true; }
  bool reduce(Buffer, int, Op) override { return true; }
  bool allgather(Buffers, Buffer) override { return true; }
  bool reduce_scatter(Buffer, Buffers, Op) override { return true; }
  bool gather(Buffers, Buffer, int) override { return true; }
  bool scatter(Buffer, Buffers, int) override { return true; }
  bool alltoall(Buffers, Buffers) override { return true; }
  void abort() noexcept override {}
};

}  // namespace

PYBIND11_MODULE(plugin, module) { def_factory<Everything>(module, "everything"); }
