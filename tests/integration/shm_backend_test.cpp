// The shared-memory backend through c10d's own interface, which no trainer sees. This is an
// executable that ddplaunch starts on three ranks.

#include "worker/comm/shm_backend.h"
#include "common/rank_sources.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "tests/support/error_from.h"
#include "worker/comm/backends.h"

namespace ddplaunch {
namespace {

using Tensors = std::vector<at::Tensor>;

struct ShmBackendTest : testing::Test {
  static c10::intrusive_ptr<c10d::Backend> backend;
  const int rank = backend->getRank();

  static Tensors one(int value) { return {at::full({2}, value, at::kLong)}; }
  static std::vector<Tensors> three(int first) {
    return {{one(first)[0], one(first + 1)[0], one(first + 2)[0]}};
  }
  static std::int64_t value_of(const at::Tensor& tensor) { return tensor[1].item<std::int64_t>(); }
};
c10::intrusive_ptr<c10d::Backend> ShmBackendTest::backend;

TEST_F(ShmBackendTest, HandsOtherReductionsToGloo) {
  Tensors product = one(rank + 2);
  c10d::AllreduceOptions options;
  options.reduceOp = c10d::ReduceOp::PRODUCT;
  backend->allreduce(product, options)->wait();
  EXPECT_EQ(value_of(product[0]), 24);

  Tensors at_root = one(rank + 2);
  backend->reduce(at_root)->wait();
  EXPECT_TRUE(rank != 0 || value_of(at_root[0]) == 9);

  Tensors share = one(0);
  auto parts = three(10);
  backend->reduce_scatter(share, parts)->wait();
  EXPECT_EQ(value_of(share[0]), 3 * (10 + rank));
}

TEST_F(ShmBackendTest, HandsOtherTransfersToGloo) {
  Tensors own = one(0);
  auto at_root = rank == 0 ? three(10) : std::vector<Tensors>();
  backend->scatter(own, at_root)->wait();
  EXPECT_EQ(value_of(own[0]), 10 + rank);

  own[0] *= 2;
  backend->gather(at_root, own)->wait();
  EXPECT_TRUE(rank != 0 || value_of(at_root[0][2]) == 24);

  Tensors received = one(0);
  const auto sent = backend->send(own, (rank + 1) % 3, 0);
  backend->recv(received, (rank + 2) % 3, 0)->wait();
  sent->wait();
  EXPECT_EQ(value_of(received[0]), 2 * (10 + (rank + 2) % 3));
}

TEST_F(ShmBackendTest, ScattersSumsAndGathersThemOverManyRounds) {
  constexpr std::int64_t kLength = 100'003;
  const at::Tensor counting = at::arange(3 * kLength, at::kDouble);
  at::Tensor piece = at::empty({kLength}, at::kDouble);
  at::Tensor own = counting * (rank + 1);
  backend->_reduce_scatter_base(piece, own)->wait();
  EXPECT_TRUE(piece.equal(6 * counting.narrow(0, rank * kLength, kLength)));

  at::Tensor whole = at::empty_like(counting);
  backend->_allgather_base(whole, piece)->wait();
  EXPECT_TRUE(whole.equal(6 * counting));
}

TEST_F(ShmBackendTest, DoesNotOpenAStrangersFile) {
  const std::string address = "/proc/self/fd/1 ddplaunch-0123456789abcdef";
  EXPECT_THAT(error_from([&] { ShmSegment::open(address, 4096, rank); }),
              testing::HasSubstr("is not at"));
}

// Last, since it leaves the backend out of use.
TEST_F(ShmBackendTest, HonoursTheTimeoutOfOneCallAndStaysFailed) {
  if (rank == 0) {
    c10d::BarrierOptions options;
    options.timeout = std::chrono::milliseconds(50);
    const auto message = error_from([&] { backend->barrier(options); });
    EXPECT_THAT(message, testing::HasSubstr("after 0.05 s waiting for rank 1, 2 in barrier"));
    EXPECT_EQ(error_from([&] { backend->barrier(); }), message);
  }
}

}  // namespace
}  // namespace ddplaunch

int main(int argc, char** argv) {
  using namespace ddplaunch;
  testing::InitGoogleTest(&argc, argv);
  Rendezvous rendezvous(read_rank_info(process_environment()), std::chrono::minutes(1), {});
  ShmBackendTest::backend = ShmBackend::connect(rendezvous, connect_gloo(rendezvous));
  const int result = RUN_ALL_TESTS();
  rendezvous.part("", [] {});
  ShmBackendTest::backend.reset();
  return result;
}
