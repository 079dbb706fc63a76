// Polling, while the page is in view and has the key that it needs.

const POLL_MS = 1000;

let timer;
let isPolling = false;
let isLockedOut = false;
let knowsModel = false;
let wasServing = false;

async function poll() {
  clearTimeout(timer);
  if (document.hidden || isPolling || isLockedOut) return;
  isPolling = true;
  try {
    const cluster = await get("cluster_info");
    await fetchRequests();
    if (cluster.is_ready && !knowsModel) await showModel();
    showStatus(cluster.is_ready ? "serving" : "not serving", cluster.is_ready ? "good" : "bad");
    if (cluster.is_ready && !wasServing) clearOutageReport();
    wasServing = cluster.is_ready;
    document.querySelector("main").hidden = false;
    drawFleets(cluster);
    drawHistory();
  } catch (error) {
    showFailure(error);
  } finally {
    isPolling = false;
    timer = setTimeout(poll, POLL_MS);
  }
}

function drawHistory() {
  const requests = [...seen.values()];
  drawPlots(requests);
  drawRequests(requests, ownRequestId);
}

/** The admin key may see the fleet, but not list its models. */
async function showModel() {
  const models = await get("v1/models").catch(() => null);
  byId("model").textContent = models?.data[0].id ?? "";
  knowsModel = true;
}

function showStatus(text, tone, outage = "") {
  if (byId("status").textContent !== text) byId("status").textContent = text;
  byId("status").className = `pill ${tone}`;
  if (byId("outage").textContent !== outage) byId("outage").textContent = outage;
  byId("outage").hidden = !outage;
  document.querySelector("main").classList.toggle("stale", Boolean(outage));
}

function showFailure(error) {
  knowsModel = wasServing = false;
  if (error.status === 401) {
    isLockedOut = true;
    document.querySelector("main").hidden = true;
    showStatus("locked", "warn");
    askForKey(
      key
        ? "The router refused that key. Try another."
        : "This router needs its API key or its admin key.",
    );
  } else {
    const cause = error instanceof Refusal ? ` (${error.message})` : "";
    showStatus(
      "unreachable",
      "bad",
      `The router does not answer${cause}. Trying again every second.`,
    );
  }
}

whenKeyIsGiven(() => {
  isLockedOut = knowsModel = false;
  forgetRequests();
  poll();
});
setUpPrompt();
byId("window").addEventListener("change", drawHistory);
addEventListener("resize", drawHistory);
document.addEventListener("visibilitychange", poll);
poll();
