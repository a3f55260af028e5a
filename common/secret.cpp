#include "common/secret.h"

#include <sys/random.h>

#include <array>
#include <boost/hash2/sha2.hpp>

#include "common/error.h"

namespace ddplaunch {

std::string new_nonce() {
  std::array<std::uint64_t, 2> bits{};
  if (getrandom(bits.data(), sizeof bits, 0) != sizeof bits) {
    throw Error(kExitLauncherFailed, "cannot get random bytes from the kernel: {}.", errno_text());
  }
  return fmt::format("{:016x}{:016x}", bits[0], bits[1]);
}

std::string sign(std::string_view secret, std::string_view text) {
  boost::hash2::hmac_sha2_256 hmac(reinterpret_cast<const unsigned char*>(secret.data()),
                                   secret.size());
  hmac.update(text.data(), text.size());
  return to_string(hmac.result());
}

bool is_same_proof(std::string_view one, std::string_view other) {
  if (one.size() != other.size()) return false;
  unsigned difference = 0;
  for (std::size_t index = 0; index < one.size(); ++index) {
    difference |= static_cast<unsigned char>(one[index]) ^ static_cast<unsigned char>(other[index]);
  }
  return difference == 0;
}

}  // namespace ddplaunch
