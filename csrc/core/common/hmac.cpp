#include "core/common/hmac.h"

#include <bit>
#include <functional>
#include <string>

namespace pgsdk {
namespace {

constexpr size_t kHashBlockBytes = 64;
using State = std::array<uint32_t, 8>;

// The first bits of the fractions of the square roots, and of the cube roots, of the primes.
constexpr State kFirstState = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                               0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
constexpr std::array<uint32_t, 64> kRoundConstants = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

uint32_t mix(uint32_t word, int first, int second) {
  return std::rotr(word, first) ^ std::rotr(word, second);
}

void absorb(State& state, std::string_view block) {
  std::array<uint32_t, kRoundConstants.size()> words{};
  for (size_t i = 0; i < kHashBlockBytes; ++i) {
    words[i / 4] = (words[i / 4] << 8U) | static_cast<uint8_t>(block[i]);
  }
  for (size_t i = kHashBlockBytes / 4; i < words.size(); ++i) {
    words[i] = words[i - 16] + (mix(words[i - 15], 7, 18) ^ (words[i - 15] >> 3U)) + words[i - 7] +
               (mix(words[i - 2], 17, 19) ^ (words[i - 2] >> 10U));
  }
  State next = state;
  for (size_t i = 0; i < words.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = next;
    const uint32_t carried = h + (mix(e, 6, 11) ^ std::rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                             kRoundConstants[i] + words[i];
    const uint32_t added = (mix(a, 2, 13) ^ std::rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    next = {carried + added, a, b, c, d + carried, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += next[i];
}

std::string padded_key(std::string key, char pad) {
  key.resize(kHashBlockBytes);
  for (char& byte : key) byte = std::bit_xor<char>()(byte, pad);
  return key;
}

std::string as_text(const Sha256& digest) { return {digest.begin(), digest.end()}; }

}  // namespace

Sha256 sha256(std::string_view message) {
  std::string padded = std::string(message) + '\x80';
  while (padded.size() % kHashBlockBytes != kHashBlockBytes - sizeof(uint64_t)) padded += '\0';
  const uint64_t bits = uint64_t{8} * message.size();
  for (size_t i = sizeof(bits); i-- > 0;) padded += static_cast<char>(bits >> (8 * i));

  State state = kFirstState;
  for (size_t at = 0; at < padded.size(); at += kHashBlockBytes) {
    absorb(state, std::string_view(padded).substr(at, kHashBlockBytes));
  }
  Sha256 digest{};
  for (size_t i = 0; i < digest.size(); ++i) {
    digest[i] = static_cast<char>(state[i / 4] >> (8 * (3 - (i % 4))));
  }
  return digest;
}

Sha256 hmac_sha256(std::string_view key, std::string_view message) {
  const std::string fitted = key.size() > kHashBlockBytes ? as_text(sha256(key)) : std::string(key);
  const Sha256 inner = sha256(padded_key(fitted, 0x36).append(message));
  return sha256(padded_key(fitted, 0x5c) + as_text(inner));
}

bool same_proof(const Sha256& expected, std::string_view given) {
  if (given.size() != expected.size()) return false;
  volatile int differences = 0;  // so that no compiler ends the loop early
  for (size_t i = 0; i < expected.size(); ++i) {
    differences = differences + static_cast<int>(expected[i] != given[i]);
  }
  return differences == 0;
}

}  // namespace pgsdk
