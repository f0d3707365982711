// The table exponential against the C library's: worst relative error, and nanoseconds a value.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <vector>

#include "../csrc/platform.h"

namespace {

constexpr int kCount = 4096;

void report(const char* name, void (*exp2)(const float*, int, float*)) {
  std::vector<float> x(kCount), y(kCount);
  double worst = 0, fastest = 1e30;
  for (int sweep = 0; sweep < 2000; ++sweep) {
    for (int i = 0; i < kCount; ++i) x[i] = -30.0f * (i + sweep / 2000.0f) / kCount;
    const auto started = std::chrono::steady_clock::now();
    exp2(x.data(), kCount, y.data());
    fastest = std::min(fastest, std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
    for (int i = 0; i < kCount; ++i) worst = std::max(worst, std::fabs(y[i] / std::exp2(double(x[i])) - 1));
  }
  std::printf("%-12s error %.1e  %.2f ns\n", name, worst, fastest / kCount * 1e9);
}

}  // namespace

int main() {
  report("exp2f", [](const float* x, int count, float* y) {
    for (int i = 0; i < count; ++i) y[i] = std::exp2(x[i]);
  });
  for (const tilefill::Kernels* kernels : tilefill::supported_kernels()) report(kernels->name, kernels->exp2);
}
