#include "comm/frame_server.h"

#include <fcntl.h>
#include <fmt/ranges.h>

#include <boost/asio/connect.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <deque>
#include <map>
#include <thread>

#include "core/error.h"

namespace zrun {
namespace {

namespace asio = boost::asio;
using namespace std::chrono_literals;
using asio::ip::tcp;
using boost::system::error_code;
using std::chrono::milliseconds;

constexpr milliseconds tick_period = 100ms;
constexpr milliseconds max_tick = 250ms;
constexpr milliseconds handshake_timeout = 15s;
// Beyond this number the oldest is closed, to save file descriptors. A real rank would connect again.
constexpr int64_t max_unauthenticated = 256;

struct Connection {
  Connection(ConnectionId number, tcp::socket opened) : id(number), socket(std::move(opened)) {}

  ConnectionId id;
  tcp::socket socket;
  // The handshake timeout pauses meanwhile, because retrying would only slow the name server further.
  bool resolving = false;
  bool ended = false;
  bool trusted = false;
  milliseconds silence{};  // For an untrusted connection, its age.
  std::array<char, 16 * kibi> read_buffer{};
  FrameReader inbox;
  std::deque<std::shared_ptr<const std::string>> outbox;
  size_t sent_bytes = 0;  // Of the first frame in the outbox, including its size prefix.
};

using ConnectionPtr = std::shared_ptr<Connection>;

// A child process that inherited a socket would keep it open, and so hide this one's death.
void set_close_on_exec(int descriptor) { ::fcntl(descriptor, F_SETFD, FD_CLOEXEC); }

class AsioFrameServer final : public FrameServer {
 public:
  explicit AsioFrameServer(Handler& handler) : handler_(handler) {}
  ~AsioFrameServer() override { stop(); }

  uint16_t listen(bool loopback_only, std::span<const uint16_t> ports) override {
    error_code error;
    for (const uint16_t port : ports) {
      error = listen_at(loopback_only ? tcp::endpoint(asio::ip::address_v4::loopback(), port)
                                      : tcp::endpoint(tcp::v6(), port));
      const bool lacks_ipv6 = !loopback_only && error && error != asio::error::address_in_use;
      if (lacks_ipv6) error = listen_at({tcp::v4(), port});
      if (error) continue;
      accept();
      return acceptor_.local_endpoint().port();
    }
    throw SystemError(
        "cannot listen for the other ranks on port {}: {}; set ZRUN_MASTER_PORT to a free port for all ranks",
        fmt::join(ports, " or "), error.message());
  }

  void stop_listening() override { acceptor_ = tcp::acceptor(events_); }

  ConnectionId connect(const std::string& host, uint16_t port) override {
    const ConnectionPtr connection = add(tcp::socket(events_));
    connection->resolving = true;
    resolver_.async_resolve(host, std::to_string(port), tcp::resolver::numeric_service,
                            [this, connection](error_code error, const tcp::resolver::results_type& found) {
                              connection->resolving = false;
                              if (is_open_after(*connection, error)) connect_socket(connection, found);
                            });
    return connection->id;
  }

  void trust(ConnectionId id) override {
    if (const ConnectionPtr connection = find(id)) {
      connection->trusted = true;
      connection->inbox.trust();
      connection->silence = {};
    }
  }

  milliseconds silence(ConnectionId id) const override {
    const ConnectionPtr connection = find(id);
    return connection ? connection->silence : 0ms;
  }

  void send(ConnectionId id, const std::shared_ptr<const std::string>& frame) override {
    if (const ConnectionPtr connection = find(id)) {
      connection->outbox.push_back(frame);
      if (connection->outbox.size() == 1) write(connection);
    }
  }

  void close(ConnectionId id) override {
    if (const ConnectionPtr connection = find(id)) {
      connection->ended = true;
      connection->socket = tcp::socket(events_);
      connections_.erase(id);
    }
  }

  void post(std::function<void()> work) override { asio::post(events_, std::move(work)); }

  void start() override {
    post([this] { tick(); });
    thread_ = std::thread([this] { events_.run(); });
  }

  void stop() override {
    events_.stop();
    if (thread_.joinable()) thread_.join();
  }

 private:
  error_code listen_at(const tcp::endpoint& endpoint) {
    try {
      tcp::acceptor acceptor(events_, endpoint.protocol());
      set_close_on_exec(acceptor.native_handle());
      acceptor.set_option(tcp::acceptor::reuse_address(true));
      if (endpoint.address().is_v6()) acceptor.set_option(asio::ip::v6_only(false));
      acceptor.bind(endpoint);
      acceptor.listen();
      acceptor_ = std::move(acceptor);
      return {};
    } catch (const boost::system::system_error& error) {
      return error.code();
    }
  }

  // After an error, such as a lack of descriptors, the next tick tries again.
  void accept() {
    if (!acceptor_.is_open() || std::exchange(accepting_, true)) return;
    acceptor_.async_accept([this](error_code error, tcp::socket socket) {
      accepting_ = false;
      if (error) return;
      const auto is_unauthenticated = [](const auto& entry) { return !entry.second->trusted; };
      if (std::ranges::count_if(connections_, is_unauthenticated) >= max_unauthenticated) {
        end(std::ranges::find_if(connections_, is_unauthenticated)->first, "too many connections");
      }
      const ConnectionPtr connection = add(std::move(socket));
      begin(connection);
      handler_.on_accepted(connection->id);
      accept();
    });
  }

  void connect_socket(const ConnectionPtr& connection, const tcp::resolver::results_type& endpoints) {
    asio::async_connect(connection->socket, endpoints, [this, connection](error_code error, const auto&) {
      if (is_open_after(*connection, error)) begin(connection);
    });
  }

  void begin(const ConnectionPtr& connection) {
    set_close_on_exec(connection->socket.native_handle());
    const int yes = 1;
    ::setsockopt(connection->socket.native_handle(), IPPROTO_TCP, TCP_NODELAY, &yes, sizeof(yes));
    connection->socket.non_blocking(true);
    read(connection);
  }

  void read(const ConnectionPtr& connection) {
    const auto on_read = [this, connection](error_code error, size_t bytes) {
      if (!is_open_after(*connection, error)) return;
      if (connection->trusted) connection->silence = {};
      connection->inbox.append({connection->read_buffer.data(), bytes});
      deliver(*connection);
      if (!connection->ended) read(connection);
    };
    connection->socket.async_read_some(asio::buffer(connection->read_buffer), on_read);
  }

  void deliver(Connection& connection) {
    while (!connection.ended) {
      const std::optional<std::string> frame = connection.inbox.next();
      if (!frame) break;
      handler_.on_frame(connection.id, *frame);
    }
    if (connection.inbox.is_refused()) end(connection.id, "it does not speak zrun's protocol");
  }

  // Write errors are left for the reader to find, so that the peer's last frames are delivered first.
  void write(const ConnectionPtr& connection) {
    error_code error;
    while (!error && !connection->outbox.empty()) write_some(*connection, error);
    if (error != asio::error::would_block) return;
    connection->socket.async_wait(tcp::socket::wait_write, [this, connection](error_code failed) {
      if (!failed && !connection->ended) write(connection);
    });
  }

  static void write_some(Connection& connection, error_code& error) {
    const std::string& frame = *connection.outbox.front();
    const auto size = static_cast<FrameSize>(frame.size());
    const size_t sent_of_size = std::min(connection.sent_bytes, sizeof(size));
    const std::array rest{asio::buffer(&size, sizeof(size)) + sent_of_size,
                          asio::buffer(frame) + (connection.sent_bytes - sent_of_size)};
    connection.sent_bytes += connection.socket.write_some(rest, error);
    if (connection.sent_bytes < sizeof(size) + frame.size()) return;
    connection.outbox.pop_front();
    connection.sent_bytes = 0;
  }

  // A late tick counts as at most max_tick, so that a suspended job or a stalled machine does not wake up to
  // find that every peer has timed out.
  void tick() {
    const auto now = std::chrono::steady_clock::now();
    const milliseconds passed =
        std::min(max_tick, std::chrono::round<milliseconds>(now - std::exchange(last_tick_, now)));
    uptime_ += passed;
    for (const auto& [id, connection] : std::map(connections_)) {
      if (!connection->resolving) connection->silence += passed;
      if (!connection->trusted && connection->silence > handshake_timeout) end(id, "no answer");
    }
    accept();
    handler_.on_tick(uptime_);
    timer_.expires_after(tick_period);
    timer_.async_wait([this](error_code /*error*/) { tick(); });
  }

  ConnectionPtr add(tcp::socket socket) {
    const ConnectionId id = next_id_++;
    return connections_[id] = std::make_shared<Connection>(id, std::move(socket));
  }

  ConnectionPtr find(ConnectionId id) const {
    const auto found = connections_.find(id);
    return found == connections_.end() ? nullptr : found->second;
  }

  bool is_open_after(const Connection& connection, error_code error) {
    if (error) {
      end(connection.id, error == asio::error::eof ? "the connection was closed" : error.message());
    }
    return !connection.ended;
  }

  void end(ConnectionId id, const std::string& cause) {
    if (!connections_.contains(id)) return;
    close(id);
    handler_.on_ended(id, cause);
  }

  Handler& handler_;
  asio::io_context events_{1};
  tcp::acceptor acceptor_{events_};
  tcp::resolver resolver_{events_};
  asio::steady_timer timer_{events_};
  std::map<ConnectionId, ConnectionPtr> connections_;
  ConnectionId next_id_ = 0;
  bool accepting_ = false;
  milliseconds uptime_{};
  std::chrono::steady_clock::time_point last_tick_ = std::chrono::steady_clock::now();
  std::thread thread_;
};

}  // namespace

std::unique_ptr<FrameServer> make_frame_server(FrameServer::Handler& handler) {
  return std::make_unique<AsioFrameServer>(handler);
}

}  // namespace zrun
