// A browser kiosk: it streams the reader's guidance to a page, and matches prints with ../matcher.py.
// No print reaches the browser.
import { execFile } from "node:child_process";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { join } from "node:path";
import { parseArgs, promisify } from "node:util";
import { requestVerdict } from "./reader.js";

const TOUCH_COUNT = 3;
const MAX_ATTEMPTS = 3; // for each touch
const TOUCH_TIMEOUT_MS = 30_000;
const ENROLMENT_MIN_QUALITY = 25;
const VERIFICATION_MIN_QUALITY = 10;
const FINAL_RETRY_REASONS = new Set(["timeout", "cancelled", "busy", "locked_out"]);
const FILES = new Map([
  ["/", ["index.html", "text/html"]],
  ["/page.js", ["page.js", "text/javascript"]],
  ["/style.css", ["style.css", "text/css"]],
]);

const { values: options } = parseArgs({
  options: {
    endpoint: { type: "string", default: "ipc:///run/raspireader-pad/request" },
    gallery: { type: "string", default: "gallery" },
    port: { type: "string", default: "8090" },
    python: { type: "string", default: "python3" },
    "allow-enrolment": { type: "boolean", default: false },
    "allow-simulated": { type: "boolean", default: false },
  },
});

class AccessDeniedError extends Error {}

async function runMatcher(operation, name, images = []) {
  const script = join(import.meta.dirname, "../matcher.py");
  const completion = promisify(execFile)(options.python, [script, "--", options.gallery, operation, name]);
  completion.child.stdin.on("error", () => {}); // `completion` reports an early exit
  completion.child.stdin.end(JSON.stringify(images.map((image) => image.toBase64())));
  const reply = JSON.parse((await completion).stdout);
  if (reply.error) throw new AccessDeniedError(reply.error);
  return reply.name;
}

async function captureLivePrint({ sendUpdate, signal }, minQuality) {
  for (let attempt = 1; ; attempt++) {
    const { verdict, reason, detail, png } = await requestVerdict({
      endpoint: options.endpoint,
      allowSimulated: options["allow-simulated"],
      timeoutMs: TOUCH_TIMEOUT_MS,
      minQuality,
      signal,
      onGuidance: ({ prompt, finger_present, captured }) =>
        sendUpdate({ prompt, state: captured ? "captured" : finger_present ? "finger" : "waiting" }),
    });
    if (verdict === "live") return png;
    if (verdict === "spoof") throw new AccessDeniedError("the finger was not accepted");
    if (verdict !== "retry") throw new Error(detail);
    if (attempt === MAX_ATTEMPTS || FINAL_RETRY_REASONS.has(reason)) throw new AccessDeniedError(detail);
    sendUpdate({ note: `Try again: ${detail}` });
  }
}

async function enrolPerson(session, name) {
  if (!options["allow-enrolment"]) throw new AccessDeniedError("enrolment needs --allow-enrolment");
  await runMatcher("validate", name);
  const images = [];
  while (images.length < TOUCH_COUNT) {
    session.sendUpdate({ note: `Touch ${images.length + 1} of ${TOUCH_COUNT}` });
    images.push(await captureLivePrint(session, ENROLMENT_MIN_QUALITY));
  }
  await runMatcher("enrol", name, images);
  return `Enrolled ${name}`;
}

async function admitPerson(session) {
  const name = await runMatcher("identify", "", [await captureLivePrint(session, VERIFICATION_MIN_QUALITY)]);
  if (name === null) throw new AccessDeniedError("the finger is not enrolled");
  console.log(`open: ${name}`); // release the lock here, never in the page
  return `Welcome, ${name}`;
}

// Runs `action`, and sends each update of the page as a line of JSON. Closing the response cancels it.
async function streamAction(response, action) {
  const controller = new AbortController();
  response.on("close", () => controller.abort());
  response.writeHead(200, { "Content-Type": "application/x-ndjson" }).flushHeaders();
  const sendUpdate = (update) => response.write(`${JSON.stringify(update)}\n`);
  try {
    sendUpdate({ state: "accepted", prompt: await action({ sendUpdate, signal: controller.signal }), note: "" });
  } catch (error) {
    const [state, prompt] = error instanceof AccessDeniedError ? ["refused", "Refused"] : ["fault", "Out of order"];
    sendUpdate({ state, prompt, note: error.message });
  }
  response.end();
}

const server = createServer(async (request, response) => {
  const origin = `http://127.0.0.1:${server.address().port}`;
  const url = URL.parse(request.url, origin);
  response.setHeader("Content-Security-Policy", "default-src 'self'; frame-ancestors 'none'");
  if (request.method === "GET" && FILES.has(url?.pathname)) {
    const [fileName, type] = FILES.get(url.pathname);
    const content = await readFile(join(import.meta.dirname, fileName));
    response.writeHead(200, { "Content-Type": `${type}; charset=utf-8` }).end(content);
  } else if (request.method !== "POST" || !["/enrol", "/verify"].includes(url?.pathname)) {
    response.writeHead(404).end("not found");
  } else if (request.headers.origin !== origin) {
    // Otherwise any site that the browser visits could enrol a finger.
    response.writeHead(403).end(`open the kiosk at ${origin}/`);
  } else if (url.pathname === "/enrol") {
    await streamAction(response, (session) => enrolPerson(session, url.searchParams.get("name") ?? ""));
  } else {
    await streamAction(response, admitPerson);
  }
});
server.listen(Number(options.port), "127.0.0.1", () => console.log(`http://127.0.0.1:${server.address().port}/`));
