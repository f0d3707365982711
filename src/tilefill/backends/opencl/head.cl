// From logits to answers, as readout.py defines them, with a work-group for each query. These are three kernels because
// PoCL's compile time doubles with each reduction in one.
#include "batch.cl"
#include "groups.cl"

// Tokens are held as floats, which are exact below 2^24.
#define NO_TOKEN (float2)(-INFINITY, 16777216.0f)

// A log-probability and a token for each rank follow it.
typedef struct {
  float token, logprob, entropy, margin, target_logprob;
  float best, log_sum;
} Answer;

#define PARAMETERS \
  global const int *batch, int queries, int first, global float *logits, int stride, int tokens, global float *answers
#define FIND_QUERY                                                                        \
  const int item = get_local_id(0), items = get_local_size(0);                            \
  const Query query = ((global const Query*)(batch + queries))[first + get_global_id(1)]; \
  global Answer* answer = (global Answer*)(answers + query.answer);                       \
  logits += get_global_id(1) * stride;

// Of a score and its token. Of equals, the lowest token wins.
float2 better(float2 a, float2 b) { return b.x > a.x || (b.x == a.x && b.y < a.y) ? b : a; }

float2 group_best(float2 mine, local float2* shared) {
  shared[get_local_id(0)] = mine;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int i = 0; i < get_local_size(0); ++i) mine = better(mine, shared[i]);
  barrier(CLK_LOCAL_MEM_FENCE);
  return mine;
}

float logprob(float logit, float scale, global const Answer* answer) {
  return (logit - answer->best) * scale - answer->log_sum;
}

// Banned tokens count here, and then their logits are overwritten.
kernel void summarize(PARAMETERS) {
  local float shared[MOST_ITEMS];
  local float4 shares[MOST_ITEMS];
  FIND_QUERY
  float first_seen = -INFINITY, second_seen = -INFINITY;
  for (int token = item; token < tokens; token += items) {
    second_seen = fmax(second_seen, fmin(first_seen, logits[token]));
    first_seen = fmax(first_seen, logits[token]);
  }
  const float best = group_max(first_seen, shared);
  float sum = 0.0f, moment = 0.0f;
  for (int token = item; token < tokens; token += items) {
    const float gap = (logits[token] - best) * query.scale, odds = exp(gap);
    sum += odds;
    moment += odds * gap;  // NaN for any logit that is not finite
  }
  shares[item] = (float4)(first_seen, second_seen, sum, moment);
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
  if (item > 0) return;
  for (int other = 1; other < items; ++other) {
    const float4 share = shares[other];
    second_seen = fmax(fmax(second_seen, share.y), fmin(first_seen, share.x));
    first_seen = fmax(first_seen, share.x);
    sum += share.z;
    moment += share.w;
  }
  answer->best = best;
  answer->log_sum = log(sum);
  answer->entropy = log(sum) - moment / sum;
  answer->margin = -expm1((second_seen - best) * query.scale) / sum;
  answer->target_logprob = query.target < 0 ? 0.0f : logprob(logits[query.target], query.scale, answer);
  for (int at = query.banned; at < query.banned_end; ++at) logits[batch[at]] = -INFINITY;
}

uint mixed(uint bits) {
  bits = (bits ^ bits >> 16) * 0x21F0AAADu;
  bits = (bits ^ bits >> 15) * 0x735A2D97u;
  return bits ^ bits >> 15;
}

float gumbel(uint key_low, uint key_high, uint token) {
  const uint bits = mixed(mixed(token ^ key_low) ^ key_high);
  // A float resolves a uniform number only near 0, so each half is measured from its own end.
  const float edge = (min(bits, ~bits) + 0.5f) * 0x1p-32f;
  return -log(bits >> 31 ? -log(edge) : -log1p(-edge));
}

kernel void choose(PARAMETERS) {
  local float2 shared[MOST_ITEMS];
  FIND_QUERY
  float2 drawn = (float2)(-INFINITY, 0.0f);
  for (int token = item; token < tokens; token += items) {
    float score = logits[token];
    if (query.temperature > 0) {
      score = (score - answer->best) / query.temperature + gumbel(query.key_low, query.key_high, token);
    }
    drawn = better(drawn, (float2)(score, token));
  }
  drawn = group_best(drawn, shared);
  if (item == 0) {
    answer->token = drawn.y;
    answer->logprob = logprob(logits[(int)drawn.y], query.scale, answer);
  }
}

// Each item holds the best of its own tokens. When that one is listed, all help to find the item's next.
kernel void rank(PARAMETERS) {
  local float2 shared[MOST_ITEMS];
  FIND_QUERY
  float2 mine = NO_TOKEN;
  for (int token = item; token < tokens; token += items) mine = better(mine, (float2)(logits[token], token));
  for (int place = 0; place < query.ranked; ++place) {
    const float2 listed = group_best(mine, shared);
    const int owner = (int)listed.y % items;
    if (item == 0) {
      vstore2((float2)(logprob(listed.x, query.scale, answer), listed.y), place, (global float*)(answer + 1));
    }
    float2 next = NO_TOKEN;
    for (int token = owner + item * items; token < tokens; token += items * items) {
      const float2 candidate = (float2)(logits[token], token);
      if (better(listed, candidate).y != token) next = better(next, candidate);
    }
    next = group_best(next, shared);
    mine = item == owner ? next : mine;
  }
}
