// Ops that bring rows into a pass and drop them from it.
#include <cstring>

#include "../require.h"
#include "op.h"

namespace tilefill {
namespace {

class Embed : public Op {
 public:
  Embed(Workspace& space, Matrix table, int output)
      : space_(space), table_(std::move(table)), output_(space.buffer(output, table_.inputs())) {}

  void run(Pass& pass, const Op*) override {
    const std::vector<int>& tokens = pass.batch.tokens;
    for (int token : tokens) require(token >= 0 && token < table_.outputs(), "a token is outside the vocabulary");
    space_.pool.run(pass.count(), [&](int row, int) { table_.read_output(tokens[pass.rows[row]], output_.row(row)); });
  }

 private:
  Workspace& space_;
  const Matrix table_;
  const Buffer& output_;
};

// Once the last layer has stored its keys and values, only rows with a query have any work left.
class KeepQueried : public Op {
 public:
  KeepQueried(Workspace& space, const std::vector<int>& buffers) {
    for (int index : buffers) {
      require(index >= 0 && index < int(space.buffers.size()), "a buffer is out of range");
      buffers_.push_back(&space.buffers[index]);
    }
  }

  void run(Pass& pass, const Op*) override {
    int kept = 0, row = 0;
    for (const Query& query : pass.batch.queries) {
      while (pass.rows[row] != query.row) ++row;
      for (const Buffer* buffer : buffers_) {
        if (kept != row) std::memcpy(buffer->row(kept), buffer->row(row), sizeof(float) * buffer->width);
      }
      pass.rows[kept++] = pass.rows[row++];
    }
    pass.rows.resize(kept);
  }

 private:
  std::vector<const Buffer*> buffers_;
};

}  // namespace

std::unique_ptr<Op> make_embed(Workspace& space, Matrix table, int output) {
  return std::make_unique<Embed>(space, std::move(table), output);
}

std::unique_ptr<Op> make_keep_queried(Workspace& space, std::vector<int> buffers) {
  return std::make_unique<KeepQueried>(space, buffers);
}

}  // namespace tilefill
