#include "launcher/net/etcd_client.h"

#include <boost/beast/core/detail/base64.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <boost/json/serialize.hpp>
#include <sstream>

#include "common/error.h"
#include "common/network.h"
#include "launcher/net/dial.h"
#include "launcher/net/tasks.h"
#include "proto/json.h"

namespace ddplaunch {
namespace {

namespace base64 = boost::beast::detail::base64;
namespace http = boost::beast::http;
using boost::json::object;

std::string to_base64(std::string_view bytes) {
  std::string text(base64::encoded_size(bytes.size()), '\0');
  base64::encode(text.data(), bytes.data(), bytes.size());
  return text;
}

std::string from_base64(std::string_view text) {
  std::string bytes(text.size(), '\0');
  bytes.resize(base64::decode(bytes.data(), text.data(), text.size()).first);
  return bytes;
}

// The gateway leaves out a field that is 0, false or empty. It writes 64-bit numbers as strings.
std::string field_of(const std::string& answer, std::string_view pointer) {
  boost::system::error_code missing;
  const boost::json::value fields = boost::json::parse(answer, missing);
  const boost::json::value* field = fields.find_pointer(pointer, missing);
  if (field == nullptr) return "";
  return field->is_string() ? std::string(field->as_string()) : serialize(*field);
}

std::string body_with(std::string_view name, std::string_view value) {
  return serialize(object{{name, value}});
}

std::string put_if(object condition, const std::string& key, const EtcdClient::Entry& entry) {
  condition["result"] = "EQUAL";
  const object put{
      {"key", to_base64(key)}, {"value", to_base64(entry.value)}, {"lease", entry.lease}};
  object body;
  body["compare"].emplace_array().push_back(condition);
  body["success"].emplace_array().push_back(object{{"request_put", put}});
  return serialize(body);
}

std::string put_if_absent(const std::string& key, const EtcdClient::Entry& entry) {
  return put_if({{"key", to_base64(key)}, {"target", "CREATE"}, {"create_revision", "0"}}, key,
                entry);
}

std::string put_if_leased(const std::string& guard, const std::string& lease,
                          const std::string& key, const EtcdClient::Entry& entry) {
  return put_if({{"key", to_base64(guard)}, {"target", "LEASE"}, {"lease", lease}}, key, entry);
}

void throw_if_failed(const boost::system::error_code& error) {
  if (error == boost::asio::error::operation_aborted) throw Error("it does not answer");
  if (error) throw Error("{}", error.message());
}

std::string request_text(const std::string& host, const std::string& path,
                         const std::string& body) {
  http::request<http::string_body> request(http::verb::post, path, 11, body);
  request.set(http::field::host, host);
  request.prepare_payload();
  std::ostringstream text;
  text << request;
  return text.str();
}

}  // namespace

EtcdClient::Call<std::optional<EtcdClient::Entry>> EtcdClient::get(std::string key) {
  const std::string answer = co_await post("/v3/kv/range", body_with("key", to_base64(key)));
  if (field_of(answer, "/kvs/0/key").empty()) co_return std::nullopt;
  co_return Entry{from_base64(field_of(answer, "/kvs/0/value")), field_of(answer, "/kvs/0/lease")};
}

EtcdClient::Call<bool> EtcdClient::create(std::string key, Entry entry) {
  const std::string answer = co_await post("/v3/kv/txn", put_if_absent(key, entry));
  co_return field_of(answer, "/succeeded") == "true";
}

EtcdClient::Call<bool> EtcdClient::put_while_held(std::string guard, std::string guard_lease,
                                                  std::string key, Entry entry) {
  const std::string answer =
      co_await post("/v3/kv/txn", put_if_leased(guard, guard_lease, key, entry));
  co_return field_of(answer, "/succeeded") == "true";
}

EtcdClient::Call<std::string> EtcdClient::grant(std::chrono::seconds time_to_live) {
  const std::string answer =
      co_await post("/v3/lease/grant", body_with("TTL", std::to_string(time_to_live.count())));
  std::string lease = field_of(answer, "/ID");
  if (lease.empty()) throw Error("etcd has granted no lease");
  co_return lease;
}

EtcdClient::Call<bool> EtcdClient::renew(std::string lease) {
  const std::string answer = co_await post("/v3/lease/keepalive", body_with("ID", lease));
  if (field_of(answer, "/result").empty()) throw Error("etcd has not renewed the lease");
  co_return !field_of(answer, "/result/TTL").empty();
}

EtcdClient::Call<void> EtcdClient::revoke(std::string lease) {
  co_await post("/v3/lease/revoke", body_with("ID", lease));
}

EtcdClient::Call<std::string> EtcdClient::post(std::string path, std::string body) {
  const std::size_t used = current_;
  const Endpoint server = servers_.at(used);
  try {
    co_return co_await post_to(server, path, body);
  } catch (const Error& error) {
    current_ = (used + 1) % servers_.size();
    throw Error("etcd at {}: {}", format_endpoint(server.host, server.ports.at(0)), error.what());
  }
}

EtcdClient::Call<std::string> EtcdClient::post_to(Endpoint server, std::string path,
                                                  std::string body) {
  using boost::asio::ip::tcp;
  const std::vector<std::string> addresses = co_await resolve_in_background(server.host);
  if (addresses.empty()) throw Error("that name has no address");
  const auto socket = std::make_shared<tcp::socket>(co_await boost::asio::this_coro::executor);
  boost::asio::steady_timer deadline(socket->get_executor(), timeout_);
  deadline.async_wait([socket](boost::system::error_code cancelled) {
    if (!cancelled) std::ignore = socket->close(cancelled);
  });
  const tcp::endpoint endpoint(boost::asio::ip::make_address(addresses[0]), server.ports.at(0));
  const auto [unconnected] = co_await socket->async_connect(endpoint, kWithError);
  throw_if_failed(unconnected);
  own_address_ = own_address_towards(addresses[0]).value_or(addresses[0]);

  const std::string request =
      request_text(format_endpoint(server.host, endpoint.port()), path, body);
  const auto [unsent, sent] =
      co_await async_write(*socket, boost::asio::buffer(request), kWithError);
  throw_if_failed(unsent);
  boost::beast::flat_buffer buffer;
  http::response<http::string_body> response;
  const auto [unread, read] = co_await http::async_read(*socket, buffer, response, kWithError);
  if (unread && unread != boost::asio::error::operation_aborted) {
    throw Error("{}. It must serve plain HTTP at that port, without TLS", unread.message());
  }
  throw_if_failed(unread);
  if (response.result() != http::status::ok) {
    throw Error("{} has failed with status {}: {}", path, response.result_int(),
                field_of(response.body(), "/message"));
  }
  co_return response.body();
}

}  // namespace ddplaunch
