// HMAC-SHA-256, as in FIPS 180-4 and RFC 2104. The core links to no library that has it.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace pgsdk {

using Sha256 = std::array<char, 32>;

Sha256 sha256(std::string_view message);
Sha256 hmac_sha256(std::string_view key, std::string_view message);
// Takes the same time wherever they differ.
bool same_proof(const Sha256& expected, std::string_view given);

}  // namespace pgsdk
