// Keeps a stream busy while the host queues the work that is to be timed.
extern "C" __global__ void hold(long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {
  }
}
