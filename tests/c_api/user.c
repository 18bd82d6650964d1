#include <devbuf/devbuf.h>

extern const devbuf_api* shared_api;

devbuf_status fill_with_sevens(void* data, ptrdiff_t nbytes) {
  const devbuf_piece dst = devbuf_bytes(data, nbytes);
  return shared_api->fill(&dst, "\7", 1, NULL, NULL);
}
