// Calls to the router that served this page, wherever a proxy has put it.

const BASE = location.origin + location.pathname.replace(/\/?$/, "/");
const PATIENCE_MS = 5000;

let key = "";
let clockSkewS = 0;

/** The time by the router's clock, which is what requests are stamped with. */
const now = () => Date.now() / 1000 + clockSkewS;

class Refusal extends Error {
  constructor(status, error) {
    super(error?.message ?? `HTTP ${status}`);
    this.status = status;
  }
}

async function call(route, options) {
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(BASE + route, {
    ...options,
    headers,
    cache: "no-store",
    redirect: "error",
  });
  if (response.ok) return response;
  throw new Refusal(response.status, (await response.json().catch(() => null))?.error);
}

async function get(route) {
  const response = await call(route, { signal: AbortSignal.timeout(PATIENCE_MS) });
  // The header has whole seconds, and can be one behind, so only a large difference counts.
  const skewS = (Date.parse(response.headers.get("date")) - Date.now()) / 1000 + 1;
  if (Math.abs(skewS - clockSkewS) > 3) clockSkewS = skewS;
  return response.json();
}

function post(route, body, signal) {
  const headers = { "content-type": "application/json" };
  return call(route, { method: "POST", headers, body: JSON.stringify(body), signal });
}

/** The chunks of a streamed completion. */
async function* stream(route, body, signal) {
  const response = await post(route, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The stream was cut off.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(500, chunk.error);
      yield chunk;
    }
  }
}

function askForKey(reason) {
  const form = byId("key-form"),
    wasHidden = form.hidden;
  byId("key-reason").textContent = reason;
  form.hidden = false;
  if (wasHidden) byId("key").focus();
}

function whenKeyIsGiven(then) {
  byId("key-form").addEventListener("submit", (event) => {
    event.preventDefault();
    const given = byId("key").value.trim();
    byId("key").value = "";
    if (!/^[ -~]+$/.test(given))
      return askForKey("A key has only ASCII letters, digits and signs.");
    key = given;
    byId("key-form").hidden = true;
    then();
  });
}
