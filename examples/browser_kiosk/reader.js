// A client of the daemon's wire protocol, with every check that a client must make.
import { hash, randomUUID } from "node:crypto";
import { Dealer } from "zeromq";

const CONNECT_TIMEOUT_MS = 2000;
const SCORING_GRACE_MS = 3000;

// Resolves to the verdict message, with the PNG in `png` if it is `live`. Aborting `signal` cancels the request.
export async function requestVerdict({ endpoint, allowSimulated, timeoutMs, minQuality, onGuidance, signal }) {
  signal.throwIfAborted();
  const id = randomUUID();
  // `immediate` queues nothing while the daemon is down. Closing the socket cancels the request.
  const socket = new Dealer({ immediate: true, linger: 0, sendTimeout: CONNECT_TIMEOUT_MS });
  const closeSignal = AbortSignal.any([signal, AbortSignal.timeout(timeoutMs + SCORING_GRACE_MS)]);
  const closeSocket = () => socket.closed || socket.close();
  closeSignal.addEventListener("abort", closeSocket);
  socket.events.on("disconnect", closeSocket);
  try {
    socket.connect(endpoint);
    const request = { v: 1, op: "verify", id, timeout_ms: timeoutMs, min_quality: minQuality, guidance: true };
    await socket.send(JSON.stringify(request)).catch((cause) => {
      throw new Error(`cannot connect to the daemon at ${endpoint}`, { cause });
    });
    for await (const [body, png] of socket) {
      const message = JSON.parse(body);
      if (message.id !== id) throw new Error(`the reply has id ${message.id}, expected ${id}`);
      if ("verdict" in message) return validateVerdict(message, png, allowSimulated);
      onGuidance(message);
    }
    throw new Error("the daemon disconnected or timed out before replying");
  } finally {
    closeSocket();
  }
}

function validateVerdict(message, png, allowSimulated) {
  if (message.simulated !== false && !allowSimulated) throw new Error("the verdict is simulated");
  if (message.verdict !== "live") return message;
  if (!png || hash("sha256", png) !== message.image?.sha256) {
    throw new Error("the image is missing, or its SHA-256 digest does not match");
  }
  return { ...message, png };
}
