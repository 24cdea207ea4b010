/* Who may ask.  Any web page can send requests to loopback, by its own name or by one that it has pointed there. */
#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "api/http.h"

const char *bolt_header(const struct bolt_exchange *x, const char *name)
{
	return MHD_lookup_connection_value(x->connection, MHD_HEADER_KIND, name);
}

static bool is_among(const struct bolt_strings *list, const char *name)
{
	for (size_t i = 0; i < list->count; i++)
		if (strcmp(list->item[i], "*") == 0 || strcasecmp(list->item[i], name) == 0)
			return true;
	return false;
}

bool bolt_origin_is_allowed(const struct bolt_exchange *x)
{
	return bolt_header(x, "Origin") && is_among(&x->server->options.origins, bolt_header(x, "Origin"));
}

static bool host_is_allowed(const struct bolt_http_options *o, const char *host)
{
	const bool bracketed = *host == '[';
	char name[256], own[256] = "";
	struct in6_addr address;

	snprintf(name, sizeof name, "%.*s", (int)MIN(strcspn(host + bracketed, bracketed ? "]" : ":"), sizeof name - 1),
	         host + bracketed);
	gethostname(own, sizeof own - 1);
	return inet_pton(bracketed ? AF_INET6 : AF_INET, name, &address) == 1 || strcasecmp(name, "localhost") == 0 ||
	       strcasecmp(name, own) == 0 || strcasecmp(name, o->host) == 0 || is_among(&o->hosts, name);
}

static bool is_key(const char *key, const char *given)
{
	return given && strlen(given) == strlen(key) && CRYPTO_memcmp(given, key, strlen(key)) == 0;
}

static bool has_key(const struct bolt_exchange *x)
{
	const char *key = x->server->options.key, *bearer = bolt_header(x, "Authorization");

	return !key || is_key(key, bolt_header(x, "x-api-key")) ||
	       (bearer && strncasecmp(bearer, "Bearer ", 7) == 0 && is_key(key, bearer + 7));
}

#define REFUSE(status, ...) (bolt_error_set(e, __VA_ARGS__), status)

int bolt_guard(const struct bolt_exchange *x, const char *method, struct bolt_error *e)
{
	const struct bolt_http_options *o = &x->server->options;
	const char *host = bolt_header(x, "Host"), *length = bolt_header(x, "Content-Length");

	if (host && !host_is_allowed(o, host))
		return REFUSE(403, "the host '%.100s' is not this server's; see --allow-host", host);
	if (bolt_header(x, "Origin") && !bolt_origin_is_allowed(x))
		return REFUSE(403, "pages from '%.100s' may not use this server; see --allow-origin",
		              bolt_header(x, "Origin"));
	if (strcmp(method, "OPTIONS") == 0)
		return 0;
	if (!has_key(x) && !(x->route && strcmp(x->route->path, "/health") == 0))
		return REFUSE(401, "the API key is missing or wrong");
	if (!x->route)
		return REFUSE(404, "there is no such route");
	if (strcmp(strcmp(method, "HEAD") == 0 ? "GET" : method, x->route->method) != 0)
		return REFUSE(405, "this route takes %s", x->route->method);
	if (length && strtoull(length, NULL, 10) > o->body_bytes)
		return REFUSE(413, "the body is larger than the limit of %zu bytes", o->body_bytes);
	return 0;
}
