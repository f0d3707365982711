#include "platform.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <new>
#include <stdexcept>
#include <system_error>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace tilefill {

extern const Kernels kernels_portable, kernels_avx2, kernels_avx_vnni, kernels_avx512, kernels_avx512_vnni,
    kernels_neon_dot, kernels_neon_i8mm;

#if defined(__x86_64__)

std::vector<const Kernels*> supported_kernels() {
  // The builtin also checks that the operating system saves the registers. Older compilers lack the other two names.
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c >> 29 & 1);
  const bool avx_vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  std::vector<const Kernels*> found;
  if (avx512 && __builtin_cpu_supports("avx512vnni")) found.push_back(&kernels_avx512_vnni);
  if (avx512) found.push_back(&kernels_avx512);
  if (avx2 && avx_vnni) found.push_back(&kernels_avx_vnni);
  if (avx2) found.push_back(&kernels_avx2);
  found.push_back(&kernels_portable);
  return found;
}

void pause_briefly() { __builtin_ia32_pause(); }

#elif defined(__aarch64__)

std::vector<const Kernels*> supported_kernels() {
#if defined(__APPLE__)
  const auto has = [](const char* feature) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value;
  };
  const bool dot = has("hw.optional.arm.FEAT_DotProd"), i8mm = has("hw.optional.arm.FEAT_I8MM");
#else
  const bool dot = getauxval(AT_HWCAP) >> 20 & 1, i8mm = getauxval(AT_HWCAP2) >> 13 & 1;
#endif
  std::vector<const Kernels*> found;
  if (dot && i8mm) found.push_back(&kernels_neon_i8mm);
  if (dot) found.push_back(&kernels_neon_dot);
  found.push_back(&kernels_portable);
  return found;
}

void pause_briefly() { asm volatile("yield"); }

#else

std::vector<const Kernels*> supported_kernels() { return {&kernels_portable}; }
void pause_briefly() {}

#endif

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this CPU cannot run the kernels named " + name);
}

long process_id() { return getpid(); }

Pages::Pages(size_t bytes) : bytes_(bytes) {
  if (bytes == 0) return;
  data_ = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data_ == MAP_FAILED) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
  madvise(data_, bytes, MADV_HUGEPAGE);
#endif
}

Pages& Pages::operator=(Pages&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

Pages::~Pages() {
  if (data_) munmap(data_, bytes_);
}

namespace {

ReadError system_failure() { return ReadError(std::generic_category().message(errno)); }

void drop_cached([[maybe_unused]] int descriptor) {
#if !defined(__APPLE__)
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
#endif
}

}  // namespace

DirectFile::DirectFile(const std::string& path) : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) throw system_failure();
#if defined(__APPLE__)
  direct_ = fcntl(descriptor_, F_NOCACHE, 1) == 0;
#else
  // Some file systems refuse. Their pages are dropped after each read instead.
  direct_ = fcntl(descriptor_, F_SETFL, O_DIRECT) == 0;
  posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
#endif
  drop_cached(descriptor_);
  opened_ = stamp();
}

DirectFile::~DirectFile() { close(descriptor_); }

DirectFile::Stamp DirectFile::stamp() const {
  struct stat status{};
  fstat(descriptor_, &status);
#if defined(__APPLE__)
  return {status.st_size, status.st_mtimespec.tv_sec, status.st_mtimespec.tv_nsec};
#else
  return {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
#endif
}

void DirectFile::read(size_t offset, size_t bytes, uint8_t* to) const {
  constexpr size_t kCachedStep = 4 << 20;
  for (size_t done = 0; done < bytes;) {
    const size_t wanted = padded(bytes) - done;
    const ssize_t count =
        pread(descriptor_, to + done, direct_ ? wanted : std::min(wanted, kCachedStep), offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw system_failure();
    if (!direct_) drop_cached(descriptor_);
    done += count;
    if (done < bytes && (count == 0 || stamp() != opened_)) throw ReadError("it has been cut short");
  }
  if (stamp() != opened_) throw ReadError("it has changed since the model was loaded");
}

}  // namespace tilefill
