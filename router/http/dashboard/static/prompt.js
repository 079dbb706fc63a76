// The box to try a prompt in.

let running = null; // its `rid`, its `connection`, and whether it `isStopped`
let ownRequestId = "";
let isReportingOutage = false;

function setUpPrompt() {
  byId("send").addEventListener("click", (event) => {
    if (event.detail > 1) event.preventDefault(); // or a double click would undo its first half
  });
  byId("try").addEventListener("submit", (event) => {
    event.preventDefault();
    if (running) stop(running);
    else tryPrompt();
  });
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !running)
      byId("try").requestSubmit();
  });
}

/** By its id, since only then does its worker say how far it got. Failing that, it hangs up. */
async function stop(request) {
  const hangUp = () => request.connection.abort();
  if (request.isStopped) return hangUp();
  request.isStopped = true;
  setTimeout(hangUp, PATIENCE_MS);
  const reply = await post("abort_request", { rid: request.rid }, request.connection.signal)
    .then((response) => response.json())
    .catch(() => null);
  if (!reply?.num_aborted) hangUp();
}

function report(message, tone = "") {
  isReportingOutage = false;
  Object.assign(byId("outcome"), { textContent: message, className: `muted ${tone}` });
  if (tone) byId("outcome").scrollIntoView({ block: "nearest" });
}

/** The router serves again. */
function clearOutageReport() {
  if (isReportingOutage) report("");
}

async function tryPrompt() {
  const output = byId("output"),
    text = new Text(),
    start = performance.now();
  const elapsed = () => duration((performance.now() - start) / 1000);
  const rid = `page-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;
  running = { rid, connection: new AbortController(), isStopped: false };
  byId("send").textContent = "Stop";
  output.replaceChildren(text);
  report("Waiting for the first token…");
  let firstToken, reason, numTokens;
  try {
    const prompt = byId("prompt").value || byId("prompt").placeholder;
    for await (const chunk of complete(prompt, running)) {
      const [choice] = chunk.choices;
      const isAtEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 30;
      text.appendData(choice?.delta?.content ?? choice?.text ?? "");
      if (isAtEnd) output.scrollTop = output.scrollHeight;
      if (!firstToken) report(`First token in ${(firstToken = elapsed())}.`);
      ownRequestId = chunk.id.replace(/\D/g, "");
      reason = choice?.finish_reason ?? reason;
      numTokens = chunk.usage?.completion_tokens ?? numTokens;
    }
    const summary = `${numTokens} tokens in ${elapsed()}, the first in ${firstToken}.`;
    report(running.isStopped ? "Stopped." : `${summary} Finish reason: ${reason}.`);
  } catch (error) {
    if (running.isStopped) report("Stopped.");
    else {
      report(error instanceof TypeError ? "The router cannot be reached." : error.message, "bad");
      isReportingOutage = !(error.status < 500);
    }
    if (error.status === 401) askForKey("Sending a prompt takes the API key.");
  } finally {
    running = null;
    byId("send").textContent = "Send";
  }
}

/** As a chat, unless the model has no template for one. */
async function* complete(prompt, { rid, connection: { signal } }) {
  const body = {
    rid,
    max_tokens: byId("max-tokens").valueAsNumber,
    temperature: byId("temperature").value ? byId("temperature").valueAsNumber : undefined,
    stream: true,
    stream_options: { include_usage: true },
  };
  try {
    yield* stream(
      "v1/chat/completions",
      { messages: [{ role: "user", content: prompt }], ...body },
      signal,
    );
  } catch (error) {
    if (error.status !== 400 || !error.message.includes("no chat template")) throw error;
    yield* stream("v1/completions", { prompt, ...body }, signal);
  }
}
