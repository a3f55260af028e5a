#pragma once

#include <string>
#include <string_view>

// Challenge and response: two processes prove that they have a secret, without sending it.
namespace ddplaunch {

// 32 random hexadecimal digits.
std::string new_nonce();

// HMAC-SHA-256, as 64 hexadecimal digits.
std::string sign(std::string_view secret, std::string_view text);

// A comparison in constant time.
bool is_same_proof(std::string_view one, std::string_view other);

}  // namespace ddplaunch
