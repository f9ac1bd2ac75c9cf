// A pgsdk backend with one TCP connection between each two ranks. It writes send and recv, and an
// allreduce around a ring for sums of float32. pgsdk composes everything else.
//
// It trusts its network: nothing here is authenticated.
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pgsdk/pybind.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <system_error>

namespace {

using pgsdk::plugin::Buffer;
using pgsdk::plugin::Context;
using pgsdk::plugin::Op;

template <typename T>
T checked(T result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return result;
}

class Socket {
 public:
  explicit Socket(int descriptor) : descriptor_(checked(descriptor, "opening a socket")) {}
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() { close(descriptor_); }

  int get() const { return descriptor_; }

  template <typename T>
  void set(int level, int option, T value) const {
    checked(setsockopt(descriptor_, level, option, &value, sizeof value), "setsockopt");
  }

  void write(const void* data, size_t bytes) const {
    for (const char* next = static_cast<const char*>(data); bytes > 0;) {
      const ssize_t sent = checked(::send(descriptor_, next, bytes, MSG_NOSIGNAL), "send");
      next += sent;
      bytes -= sent;
    }
  }

  void read(void* data, size_t bytes) const {
    for (char* next = static_cast<char*>(data); bytes > 0;) {
      const ssize_t got = checked(::recv(descriptor_, next, bytes, 0), "recv");
      if (got == 0) throw std::runtime_error("a peer closed its connection");
      next += got;
      bytes -= got;
    }
  }

 private:
  int descriptor_;
};

// Opens a socket for the address, and calls `bind` or `connect` on it.
std::unique_ptr<Socket> open_socket(const std::string& host, const std::string& port,
                                    decltype(&connect) use) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port.c_str(), &hints, &found)) {
    throw std::runtime_error(host + ": " + gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owned(found, freeaddrinfo);
  auto opened = std::make_unique<Socket>(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  checked(use(opened->get(), found->ai_addr, found->ai_addrlen), host.c_str());
  return opened;
}

std::string port_of(const Socket& listener) {
  sockaddr_in6 address{};  // the port is in the same place for IPv4
  socklen_t length = sizeof address;
  checked(getsockname(listener.get(), reinterpret_cast<sockaddr*>(&address), &length), "name");
  return std::to_string(ntohs(address.sin6_port));
}

class Sockets final : public pgsdk::plugin::Backend {
 public:
  // Each rank calls the lower ranks, and answers the higher ones.
  explicit Sockets(const Context& context)
      : rank_(context.rank), size_(context.size), peers_(context.size) {
    const std::unique_ptr<Socket> listener = open_socket(context.host, "0", bind);
    checked(listen(listener->get(), size_), "listen");
    context.store.set("host " + std::to_string(rank_), context.host);
    context.store.set("port " + std::to_string(rank_), port_of(*listener));
    for (int peer = 0; peer < rank_; ++peer) {
      const std::string host = context.store.get("host " + std::to_string(peer));
      const std::string port = context.store.get("port " + std::to_string(peer));
      peers_[peer] = open_socket(host, port, connect);
      peers_[peer]->write(&rank_, sizeof rank_);
    }
    listener->set(SOL_SOCKET, SO_RCVTIMEO, timeval{static_cast<time_t>(context.timeout) + 1, 0});
    for (int count = rank_ + 1; count < size_; ++count) {
      auto caller = std::make_unique<Socket>(accept4(listener->get(), {}, {}, SOCK_CLOEXEC));
      int peer = 0;
      caller->read(&peer, sizeof peer);
      if (peer <= rank_ || peer >= size_ || peers_[peer]) throw std::runtime_error("a stranger");
      peers_[peer] = std::move(caller);
    }
    for (const auto& peer : peers_) {
      if (peer) peer->set(IPPROTO_TCP, TCP_NODELAY, 1);
      if (peer) peer->set(SOL_SOCKET, SO_RCVTIMEO, timeval{});  // pgsdk keeps the deadlines
    }
  }

  bool send(Buffer data, int dst) override {
    peers_[dst]->write(data.data, data.bytes);
    return true;
  }

  bool recv(Buffer data, int src) override {
    peers_[src]->read(data.data, data.bytes);
    return true;
  }

  bool allreduce(Buffer data, Op op) override {
    if (op != Op::kSum || std::strcmp(data.dtype, "float32") != 0) return false;
    const auto slice = [&](int index) {
      const size_t own = (index + 2 * size_) % size_;
      const size_t first = data.count * own / size_;
      return std::span(reinterpret_cast<float*>(data.data) + first,
                       (data.count * (own + 1) / size_) - first);
    };
    // Each slice goes around once to be summed, and once more to be shared.
    std::vector<float> terms;
    for (int step = 0; step < size_ - 1; ++step) {
      const std::span<float> sums = slice(rank_ - step - 1);
      terms.resize(sums.size());
      pass_on(slice(rank_ - step), terms);
      std::ranges::transform(sums, terms, sums.begin(), std::plus());
    }
    for (int step = 0; step < size_ - 1; ++step) {
      pass_on(slice(rank_ - step + 1), slice(rank_ - step));
    }
    return true;
  }

  void abort() noexcept override {
    for (const auto& peer : peers_) {
      if (peer) shutdown(peer->get(), SHUT_RDWR);
    }
  }

 private:
  // Odd ranks read first, or else all might block in a write.
  void pass_on(std::span<const float> to_next, std::span<float> from_last) {
    const Socket& next = *peers_[(rank_ + 1) % size_];
    const Socket& last = *peers_[(rank_ + size_ - 1) % size_];
    if (rank_ % 2 == 1) last.read(from_last.data(), from_last.size_bytes());
    next.write(to_next.data(), to_next.size_bytes());
    if (rank_ % 2 == 0) last.read(from_last.data(), from_last.size_bytes());
  }

  int rank_;
  int size_;
  std::vector<std::unique_ptr<Socket>> peers_;
};

}  // namespace

PYBIND11_MODULE(pgsdk_sockets, module) { pgsdk::plugin::def_factory<Sockets>(module, "create"); }
