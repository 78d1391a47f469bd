#include <gmock/gmock.h>
#include <netinet/in.h>
#include <unistd.h>

#include <format>

#include "tandem/core/error.h"
#include "tandem/swarm/transport/network.h"

namespace tandem::swarm {
namespace {

using namespace std::chrono_literals;

std::string find_free_address() {
  const int socket_fd = ::socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(address);
  EXPECT_EQ(::bind(socket_fd, reinterpret_cast<sockaddr*>(&address), size), 0);
  ::getsockname(socket_fd, reinterpret_cast<sockaddr*>(&address), &size);
  ::close(socket_fd);
  return std::format("127.0.0.1:{}", ntohs(address.sin_port));
}

template <typename Condition>
bool wait_until(const Condition& condition) {
  for (int poll_count = 0; poll_count < 3000 && !condition(); ++poll_count)
    std::this_thread::sleep_for(10ms);
  return condition();
}

class Security : public testing::Test {
 protected:
  Credentials issue_member(const std::string& name, double validity_seconds = 600) const {
    return issue_certificate(authority_, name, validity_seconds);
  }

  static void exchange_handshakes(Keyring& a, Keyring& b) {
    a.open(b.make_handshake(a.id()));
    b.open(a.make_handshake(b.id()));
  }
  static std::string seal_test_frame(const Keyring& from, const Keyring& to) {
    return from.seal(to.id(), 0, [](std::string& out) { out += "the weights"; });
  }

  Credentials authority_ = create_authority();
  Keyring a_{issue_member("a")}, b_{issue_member("b")};
};

TEST_F(Security, OnlyTheRecipientDecryptsAFrameAndReplaysAreRejected) {
  Keyring relay(issue_member("relay"));
  exchange_handshakes(a_, b_);
  exchange_handshakes(a_, relay);
  const std::string first = seal_test_frame(a_, b_), second = seal_test_frame(a_, b_);
  EXPECT_THAT(first, testing::Not(testing::HasSubstr("weights")));
  EXPECT_FALSE(relay.open(first));
  EXPECT_FALSE(a_.open(first));
  for (size_t i = 0; i < first.size(); ++i) {
    std::string changed = first;
    changed[i] ^= 1;
    EXPECT_FALSE(b_.open(changed));
    EXPECT_FALSE(b_.open(first.substr(0, i)));
  }
  for (const std::string& frame : {second, first}) {
    const auto opened = b_.open(frame);
    ASSERT_TRUE(opened);
    EXPECT_EQ(opened->name, "a");
    EXPECT_EQ(opened->plaintext.bytes(), "the weights");
    exchange_handshakes(a_, b_);
    EXPECT_FALSE(b_.open(frame));
  }
  const std::string late = seal_test_frame(a_, b_);
  for (int i = 0; i < 5000; ++i) ASSERT_TRUE(b_.open(seal_test_frame(a_, b_)));
  EXPECT_FALSE(b_.open(late));
}

// Each excluded peer accepts the member, so the rejection is the member's.
TEST_F(Security, UnknownExpiredAndRevokedPeersAreRejected) {
  Keyring expired(issue_member("late", -1)), revoked(issue_member("gone"));
  exchange_handshakes(a_, revoked);
  EXPECT_FALSE(a_.revoke(Revocation::create("gone", issue_member("b"))));
  EXPECT_TRUE(a_.is_admitted(revoked.id()));
  EXPECT_TRUE(a_.revoke(Revocation::create("gone", authority_)));
  exchange_handshakes(a_, expired);
  for (const Keyring* excluded_peer : {&expired, &revoked}) {
    ASSERT_NE(seal_test_frame(*excluded_peer, a_), "");
    EXPECT_FALSE(a_.open(seal_test_frame(*excluded_peer, a_)));
    EXPECT_EQ(seal_test_frame(a_, *excluded_peer), "");
  }
  revoked.open(a_.make_handshake(revoked.id()));
  EXPECT_TRUE(revoked.is_revoked("gone"));

  // A member's certificate is not a certificate authority.
  for (const Credentials& issuer : {create_authority(), issue_member("b")}) {
    const Keyring foreign_peer(issue_certificate(issuer, "b", 600));
    EXPECT_FALSE(a_.open(foreign_peer.make_handshake(a_.id())));
    EXPECT_EQ(seal_test_frame(a_, foreign_peer), "");
  }
  Credentials mismatched = issue_member("b");
  mismatched.key = issue_member("b").key;
  EXPECT_THROW(Keyring{mismatched}, UserError);
}

TEST_F(Security, TlsRejectsNonMembersAndOversizedMessages) {
  const std::string address = find_free_address();
  std::atomic<size_t> received = 0;
  const auto router =
      Session::listen(address, {.credentials = issue_member("a"), .max_message_bytes = 1 << 20});
  router->subscribe("key", [&](const std::string& bytes) { received += bytes.size(); });
  Credentials foreign_peer = issue_certificate(create_authority(), "b", 600);
  foreign_peer.authority = authority_.authority;
  EXPECT_FALSE(Session::dial(address, {foreign_peer}));
  EXPECT_FALSE(Session::dial(address, {issue_member("late", -1)}));
  EXPECT_FALSE(
      Session::dial(address, {.credentials = {authority_.authority}, .uses_mutual_tls = false}));
  EXPECT_THROW(Session::listen(address, {issue_member("a")}), UserError);

  for (const size_t size : {2 << 20, 100}) {
    const auto client = Session::dial(address, {issue_member("b")});
    ASSERT_TRUE(client);
    client->put("key", std::string(size, 'x'), Session::DeliveryClass::kBulk);
  }
  EXPECT_TRUE(wait_until([&] { return received > 0; }));
  EXPECT_EQ(received, 100);
}

TEST_F(Security, ClientsCommunicateThroughARelayUntilOneIsRevoked) {
  const std::string address = find_free_address();
  const Network relay(
      {.credentials = issue_member("relay"), .listen = address, .announce = address});
  Network a({.credentials = issue_member("a"), .address_book = {{address}}});
  Network b({.credentials = issue_member("b"), .address_book = {{address}}});
  ASSERT_TRUE(wait_until([&] { return a.get_peers().size() == 2 && b.get_peers().size() == 2; }));
  a.send(b.keyring().id(), std::make_shared<Message>(PeerStatus{.name = "forged"}));
  std::optional<Network::Event> event;
  ASSERT_TRUE(wait_until([&] {
    return (event && event->message) || ((event = b.poll_event(0ms)) && event->message);
  }));
  EXPECT_EQ(std::get<PeerStatus>(*event->message).name, "a");

  const Network admin({.credentials = issue_member("host"),
                       .address_book = {{address}, {Revocation::create("a", authority_)}}});
  EXPECT_TRUE(wait_until([&] {
    return !b.keyring().is_admitted(a.keyring().id()) &&
           !relay.keyring().is_admitted(a.keyring().id()) && a.keyring().is_revoked("a") &&
           admin.are_revocations_acknowledged();
  }));
}

TEST(Addresses, RejectInvalidSyntaxAndZenohSettings) {
  for (const char* valid : {"a-b.example:1", "10.0.0.1:65535", "[::1]:80"})
    EXPECT_TRUE(is_address(valid));
  for (const char* invalid : {"", "a", ":1", "a:", "a:0", "a:65536", "a:1#iface=x", "a?x=y:1",
                              "::1:80", "tcp/a:1", "a:-1", "[]:1"}) {
    EXPECT_FALSE(is_address(invalid)) << invalid;
  }
}

}  // namespace
}  // namespace tandem::swarm
