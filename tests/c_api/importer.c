/* One half of a consumer: it fetches the table, and user.c uses it. */
#include <devbuf/devbuf.h>

const devbuf_api* shared_api;

int fetch_table(void) {
  shared_api = devbuf_import();
  return shared_api ? 0 : -1;
}
