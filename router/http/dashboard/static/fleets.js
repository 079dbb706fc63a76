// The fleets, their workers, and which fleet holds requests up.

const FLEETS = {
  context: { title: "Context", work: "prefill" },
  generation: { title: "Generation", work: "decode" },
  mixed: { title: "Mixed", work: "both phases" },
  encoder: { title: "Encoder", work: "media" },
};
const POOL_PARTS = ["in_use", "leased", "cached"];
const MEMORY_S = 10;
const MIN_BACKLOG = 1; // requests, on average
const MAX_NAMED = 3; // pairs or workers, in a banner

let backlogs = [];
const fleetCards = new Map();

function drawFleets(cluster) {
  const fleets = Object.keys(FLEETS)
    .map((role) => summarize(role, cluster.current_workers[`${role}_servers`]))
    .filter((fleet) => fleet.workers.length);
  const bottleneck = findBottleneck(fleets, cluster.num_queued);
  drawVerdict(cluster, fleets, bottleneck);
  drawStaging(cluster.host_staging);
  for (const [role, card] of fleetCards) card.hidden = !fleets.some((fleet) => fleet.role === role);
  for (const fleet of fleets) drawFleet(fleet, fleet.role === bottleneck?.role);
}

function summarize(role, workers) {
  const blocks = (name) => sum(workers, (worker) => worker.blocks[name]);
  return {
    role,
    workers,
    numReady: sum(workers, (worker) => worker.state === "ready"),
    numRunning: sum(workers, (worker) => worker.num_running),
    numWaiting: sum(workers, (worker) => worker.num_waiting),
    // A worker reports between steps, so one that was idle lists the prompt that it is computing.
    numHeldUp: sum(workers, (worker) => Math.max(0, worker.num_waiting - !worker.num_running)),
    poolUse: (blocks("in_use") + blocks("leased")) / (blocks("total") || 1),
  };
}

/**
 * The fleet that the most requests have been waiting for. A request keeps its place on a decoder
 * all through its prefill, so the router's queue is laid to the fleet that has most of those.
 */
function findBottleneck(fleets, numQueued) {
  const held = (fleet) => fleet.numRunning + fleet.numWaiting;
  const fullest = fleets.reduce((a, b) => (held(a) > held(b) ? a : b), fleets[0]);
  const waits = fleets.map((fleet) => [
    fleet.role,
    fleet.numHeldUp + (fleet === fullest ? numQueued : 0),
  ]);
  backlogs = backlogs.filter((each) => each.time > now() - MEMORY_S);
  backlogs.push({ time: now(), ...Object.fromEntries(waits) });
  return fleets
    .map(({ role }) => ({
      role,
      backlog: sum(backlogs, (each) => each[role] ?? 0) / backlogs.length,
    }))
    .filter(({ backlog }) => backlog >= MIN_BACKLOG)
    .sort((a, b) => b.backlog - a.backlog)[0];
}

function drawVerdict(cluster, fleets, bottleneck) {
  const numOut = sum(fleets, (fleet) => fleet.workers.length - fleet.numReady);
  const down = fleets.flatMap(({ workers }) => workers).filter(({ state }) => state === "down");
  let [tone, headline, detail] = ["good", "No bottleneck.", "No fleet has a lasting queue."];
  if (!cluster.is_ready) {
    [tone, headline, detail] = ["bad", "Not serving.", cluster.problem];
  } else if (bottleneck) {
    [tone, headline] = ["warn", `The ${bottleneck.role} fleet is the bottleneck.`];
    detail = `Requests waiting for it: ${count(bottleneck.backlog)}, on average over ${MEMORY_S} s.`;
  } else if (numOut) {
    [tone, headline] = [
      "warn",
      `${numOut} ${numOut > 1 ? "workers are" : "worker is"} out of service.`,
    ];
  }
  if (down.length) {
    const names = someOf(down.map((worker) => worker.id ?? worker.address));
    headline += ` ${names} ${down.length > 1 ? "are" : "is"} down.`;
  }
  for (const problem of cluster.listing_problems) detail += ` ${problem}`;
  if (cluster.num_queued) detail += ` In the router's queue now: ${count(cluster.num_queued)}.`;
  byId("verdict").className = `banner ${tone}`;
  setChildren(byId("verdict"), [element("b", "", headline), element("span", "", ` ${detail}`)]);
}

function someOf(names) {
  const numOthers = names.length - MAX_NAMED;
  const others = numOthers > 0 ? ` and ${count(numOthers)} more` : "";
  return names.slice(0, MAX_NAMED).join(", ") + others;
}

function drawStaging(groups) {
  const banners = groups.map(({ cause, mend, pairs }) => {
    const names = pairs.map(({ owner, reader }) => `${owner} → ${reader}`);
    return element(
      "p",
      "banner warn",
      element("b", "", "KV between GPUs is staged through the host,"),
      element("span", "", ` because ${cause}. ${mend}`),
      element("span", "muted", ` Pairs: ${someOf(names)}.`),
    );
  });
  byId("staging").hidden = !groups.length;
  setChildren(byId("staging"), banners);
}

function drawFleet(fleet, isBottleneck) {
  const { role, workers } = fleet;
  if (!fleetCards.has(role)) {
    const parts = ["heading", "figures", "workers"].map((name) => element("div", name));
    const key = element("div", "legend", "KV pool:", ...legend(POOL_PARTS));
    fleetCards.set(role, byId("fleets").appendChild(element("article", "", ...parts, key)));
  }
  const card = fleetCards.get(role),
    [heading, figures, list] = card.children;
  const figure = (value, name, tone) => element("div", "muted", element("b", tone, value), name);
  card.className = `card fleet ${role}${isBottleneck ? " bottleneck" : ""}`;
  setChildren(heading, [
    element("h2", "", FLEETS[role].title),
    element("span", "muted", FLEETS[role].work),
    isBottleneck ? element("span", "pill warn", "bottleneck") : element("span"),
  ]);
  setChildren(figures, [
    figure(
      `${fleet.numReady}/${workers.length}`,
      "ready",
      fleet.numReady < workers.length && "bad",
    ),
    figure(count(fleet.numRunning), "running"),
    figure(count(fleet.numWaiting), "waiting", fleet.numHeldUp && "warn"),
    figure(`${Math.round(100 * fleet.poolUse)}%`, "pool held", fleet.poolUse > 0.9 && "warn"),
  ]);
  const trouble = ({ state }) => (state !== "ready") + (state === "down");
  const troubledFirst = [...workers].sort((a, b) => trouble(b) - trouble(a));
  setChildren(list, troubledFirst.map(workerRow));
}

function workerRow(worker) {
  const { blocks } = worker;
  const facts = [worker.address, worker.kernels, worker.pid && `pid ${worker.pid}`].filter(Boolean);
  const pool = bar(
    "pool",
    POOL_PARTS.map((name) => [name, blocks[name]]),
    blocks.total,
  );
  const counts = [...POOL_PARTS, "free"].map((name) => `${blocks[name]} ${name.replace("_", " ")}`);
  return element(
    "div",
    "worker",
    withTitle(facts.join(", "), element("span", "name", worker.id ?? worker.address)),
    element("span", `pill ${worker.state}`, worker.state + (worker.is_lent ? ", lent" : "")),
    element("span", "muted", `${count(worker.num_running)} run, ${count(worker.num_waiting)} wait`),
    withTitle(`Blocks: ${counts.join(", ")}`, pool),
    worker.problem && element("span", "problem bad", worker.problem),
  );
}
