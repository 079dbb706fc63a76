// The requests that the page has seen, and the latest as bars of their phases.

const PHASES = ["queue", "prefill", "transfer", "decode", "unknown"];
const NUM_ROWS = 12;
const MAX_KEPT = 20000;
const MIN_FETCHED = 32,
  MAX_FETCHED = 1000;
const RATE_SPAN_S = 10;

const seen = new Map(); // oldest first
let numToFetch = MAX_FETCHED;

const nameOf = (request) => `${request.request_id}/${request.prompt_index}/${request.arrival_time}`;

/** It asks for about twice what was new last time, and for more at once if that left a gap. */
async function fetchRequests() {
  let latest = await get(`perf_metrics?limit=${numToFetch}`);
  if (latest.length === numToFetch && numToFetch < MAX_FETCHED && !seen.has(nameOf(latest[0]))) {
    latest = await get(`perf_metrics?limit=${MAX_FETCHED}`);
  }
  const unseen = latest.filter((request) => !seen.has(nameOf(request)));
  numToFetch = Math.min(MAX_FETCHED, MIN_FETCHED + 2 * unseen.length);
  for (const request of unseen) seen.set(nameOf(request), request);
  for (const name of seen.keys()) {
    if (seen.size <= MAX_KEPT) break;
    seen.delete(name);
  }
}

/** Another key sees other requests. */
function forgetRequests() {
  seen.clear();
  numToFetch = MAX_FETCHED;
  byId("requests").replaceChildren();
}

function drawRequests(requests, ownId) {
  const recent = requests.filter((request) => request.last_token_time > now() - RATE_SPAN_S);
  const rate = (value) => count(sum(recent, value) / RATE_SPAN_S);
  byId("throughput").textContent =
    `${rate(() => 1)} requests/s, ${rate((r) => r.output_tokens)} output tokens/s`;

  const list = byId("requests");
  if (list.querySelector("details[open]")) return; // it holds still while one is being read
  const rows = requests.slice(-NUM_ROWS).reverse();
  const longestS = Math.max(
    ...rows.map((request) => request.last_token_time - request.arrival_time),
  );
  const empty = element("p", "empty", "No requests yet. Send one, and it shows here as it ends.");
  const hasTenants = rows.some((request) => request.tenant);
  const titles = [
    element("span", "", "arrived"),
    hasTenants && element("span", "tenant", "tenant"),
    element("span", "", "tokens in → out"),
    element("span", "lane"),
    element("span", "total", "total"),
  ];
  const bars = rows.map((request) =>
    requestRow(request, longestS, request.request_id === ownId, hasTenants),
  );
  setChildren(byId("phases"), legend(namesIn(rows.flatMap(phasesOf))));
  setChildren(list, rows.length ? [element("div", "request muted", ...titles), ...bars] : [empty]);
}

/** The usual phases, and `unknown` only if some time is. */
const namesIn = (phases) =>
  PHASES.filter((name) => name !== "unknown" || phases.some(([phase]) => phase === name));

/** [phase, seconds] in order. Servers' clocks differ and phases can overlap, so none may go back. */
function phasesOf(request) {
  const end = request.last_token_time;
  // After a hang-up or a failure, no worker may have said whether it had begun.
  const start = request.first_scheduled_time;
  const isKnown = start || (request.context_server && !request.output_tokens);
  const hasDecoded = request.output_tokens > 1 || request.kv_cache_transfer_end;
  const isCutShort = ["cancelled", "timeout", "error"].includes(request.outcome);
  const marks = [
    [isKnown ? "queue" : "unknown", start ?? request.first_token_time ?? end],
    ["prefill", request.first_token_time ?? end],
    ["queue", request.kv_cache_transfer_start ?? 0],
    ["transfer", request.kv_cache_transfer_end ?? 0],
    [hasDecoded ? "decode" : isCutShort ? "unknown" : "prefill", end],
  ];
  const phases = [];
  let time = request.arrival_time;
  for (const [phase, mark] of marks) {
    const until = Math.min(mark, end);
    if (until <= time) continue;
    if (phases.at(-1)?.[0] !== phase) phases.push([phase, 0]);
    phases.at(-1)[1] += until - time;
    time = until;
  }
  return phases;
}

function requestRow(request, longestS, isOwn, hasTenants) {
  const phases = phasesOf(request),
    { outcome } = request;
  const times = namesIn(phases).map(
    (name) => `${name} ${duration(sum(phases, ([phase, s]) => (phase === name) * s))}`,
  );
  const path = [...new Set([request.context_server, request.generation_server])]
    .filter(Boolean)
    .join(" → ");
  const facts = [
    `Request ${request.request_id}: ${outcome}`,
    request.error,
    request.tenant && `Tenant: ${request.tenant}`,
    times.join(", "),
    `${request.prompt_tokens} tokens in (${request.cached_tokens} cached), ${request.output_tokens} out`,
    path && `${path}${request.transport ? `, ${request.transport}` : ""}`,
    request.migrations && `Moves: ${request.migrations}`,
  ].filter(Boolean);
  const lane = bar("", phases, request.last_token_time - request.arrival_time);
  lane.style.width = `${(100 * (request.last_token_time - request.arrival_time)) / longestS}%`;
  const flag =
    !["stop", "length"].includes(outcome) &&
    element("span", outcome === "error" ? "pill bad" : "pill", outcome);
  const summary = element(
    "summary",
    isOwn ? "request mine" : "request",
    element("span", "muted", new Date(1000 * request.arrival_time).toTimeString().slice(0, 8)),
    hasTenants && element("span", "tenant", request.tenant),
    element("span", "muted", `${count(request.prompt_tokens)} → ${count(request.output_tokens)}`),
    element("div", "lane", lane, flag),
    element("span", "total", duration(request.last_token_time - request.arrival_time)),
    request.error && element("span", "reason", request.error),
  );
  return element(
    "details",
    "",
    withTitle(facts.join("\n"), summary),
    element("p", "muted", facts.join("\n")),
  );
}
