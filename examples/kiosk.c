/* Requests one verdict, and writes a live fingerprint to standard output as PNG for a matcher.
 *
 *   apt install libzmq3-dev libjansson-dev libssl-dev
 *   cc kiosk.c -o kiosk -lzmq -ljansson -lcrypto
 *   ./kiosk TRANSACTION [ENDPOINT [--allow-simulated]] > print.png
 */
#include <jansson.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zmq.h>

enum { FINGER_TIMEOUT_MS = 30000, SCORING_GRACE_MS = 3000, CONNECT_TIMEOUT_MS = 5000 };

/* Exiting closes the connection, which cancels a pending request. */
static void deny_access(const char *message) {
    fprintf(stderr, "closed: %s\n", message);
    exit(1);
}

static void set_socket_option(void *socket, int option, int value) {
    zmq_setsockopt(socket, option, &value, sizeof value);
}

static int has_digest(zmq_msg_t *image, const char *expected) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    char hex[2 * SHA256_DIGEST_LENGTH + 1];
    SHA256(zmq_msg_data(image), zmq_msg_size(image), digest);
    for (int i = 0; i < SHA256_DIGEST_LENGTH; i++) sprintf(hex + 2 * i, "%02x", digest[i]);
    return strcmp(hex, expected) == 0;
}

int main(int argc, char **argv) {
    if (argc < 2) deny_access("usage: kiosk TRANSACTION [ENDPOINT [--allow-simulated]]");
    const char *transaction = argv[1], *endpoint = argc > 2 ? argv[2] : "ipc:///run/raspireader-pad/request";
    int allow_simulated = argc > 3 && strcmp(argv[3], "--allow-simulated") == 0;

    void *socket = zmq_socket(zmq_ctx_new(), ZMQ_REQ);
    set_socket_option(socket, ZMQ_IMMEDIATE, 1); /* do not queue the request while the daemon is down */
    set_socket_option(socket, ZMQ_SNDTIMEO, CONNECT_TIMEOUT_MS);
    set_socket_option(socket, ZMQ_RCVTIMEO, FINGER_TIMEOUT_MS + SCORING_GRACE_MS);
    char *request = json_dumps(json_pack("{s:i, s:s, s:s, s:i}", "v", 1, "op", "verify", "id", transaction,
                                         "timeout_ms", FINGER_TIMEOUT_MS), 0);
    if (!request) deny_access("TRANSACTION is not valid UTF-8");
    if (zmq_connect(socket, endpoint) || zmq_send(socket, request, strlen(request), 0) < 0)
        deny_access("cannot connect to the daemon");

    zmq_msg_t body, image;
    zmq_msg_init(&body);
    zmq_msg_init(&image);
    if (zmq_msg_recv(&body, socket, 0) < 0) deny_access("timed out waiting for the reply");
    json_t *reply = json_loadb(zmq_msg_data(&body), zmq_msg_size(&body), 0, NULL);
    const char *id, *verdict, *reason, *digest;
    int simulated;
    if (json_unpack(reply, "{s:s, s:s, s:s, s:b}", "id", &id, "verdict", &verdict, "reason", &reason,
                    "simulated", &simulated) || strcmp(id, transaction))
        deny_access("the reply is malformed, or its id is not TRANSACTION");
    if (simulated && !allow_simulated) deny_access("the verdict is simulated");
    if (strcmp(verdict, "live")) deny_access(reason);
    if (json_unpack(reply, "{s:{s:s}}", "image", "sha256", &digest) || !zmq_msg_more(&body) ||
        zmq_msg_recv(&image, socket, 0) < 0 || !has_digest(&image, digest))
        deny_access("the image is missing, or its SHA-256 digest does not match");

    return fwrite(zmq_msg_data(&image), zmq_msg_size(&image), 1, stdout) != 1 || fflush(stdout);
}
