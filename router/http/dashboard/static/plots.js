// Latencies over time: a dot for each request as it ends, and a line through their medians.

const PLOTS = [
  {
    title: "First token",
    hue: "prefill",
    of: (r) => r.first_token_time && r.first_token_time - r.arrival_time,
  },
  {
    title: "Token gap",
    hint: "Each request's mean",
    hue: "decode",
    of: (r) =>
      r.output_tokens > 1 &&
      r.first_token_time &&
      (r.last_token_time - r.first_token_time) / (r.output_tokens - 1),
  },
  { title: "End to end", hue: "mixed", of: (r) => r.last_token_time - r.arrival_time },
];
const NUM_SLICES = 12;
const MAX_DOTS = 600;
const OUTLIER = 2; // times the p90. Slower requests sit on the top line, or they would flatten the rest.
const FRAME = { left: 56, right: 4, top: 8, bottom: 112, height: 132 };

const ascending = (values) => Float64Array.from(values).sort();
const percentile = (ordered, share) => ordered[Math.ceil(share * ordered.length) - 1];

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function drawPlots(requests) {
  const spanS = Number(byId("window").value),
    start = now() - spanS;
  const shown = requests.filter(
    (r) => r.last_token_time > start && ["stop", "length"].includes(r.outcome),
  );
  if (!byId("plots").children.length) {
    byId("plots").append(...PLOTS.map(({ hue }) => element("div", `card plot ${hue}`)));
  }
  PLOTS.forEach((plot, index) => {
    const points = shown
      .map((r) => ({
        share: Math.min(1, (r.last_token_time - start) / spanS),
        slice: Math.floor((NUM_SLICES * r.last_token_time) / spanS), // fixed, so the line only slides
        value: plot.of(r),
      }))
      .filter(({ value }) => value > 0);
    drawPlot(byId("plots").children[index], plot, points, spanS);
  });
}

function drawPlot(card, plot, points, spanS) {
  const values = ascending(points.map(({ value }) => value));
  const figure = (name, share) =>
    element("span", "", `${name} `, element("b", "", duration(percentile(values, share))));
  const figures = points.length ? [figure("p50", 0.5), figure("p99", 0.99)] : [];
  const title = withTitle(plot.hint ?? "", element("h3", "", plot.title));
  const heading = element("div", "heading", title, element("span", "legend", ...figures));

  const padding = 2 * parseFloat(getComputedStyle(card).paddingLeft);
  const { left, top, bottom } = FRAME,
    right = card.clientWidth - padding - FRAME.right;
  const ceiling = roundUp(
    points.length ? Math.min(values.at(-1), OUTLIER * percentile(values, 0.9)) : 1,
  );
  const x = (share) => (left + share * (right - left)).toFixed(1);
  const y = (value) => (bottom - Math.min(1, value / ceiling) * (bottom - top)).toFixed(1);
  const label = (text, x, y, anchor) => shape("text", { x, y, "text-anchor": anchor }, text);
  const ticks = [0, ceiling / 2, ceiling],
    step = Math.ceil(points.length / MAX_DOTS);
  const dots = points.filter(({ value }, index) => index % step === 0 || value === values.at(-1));
  const line = medians(points).map(
    ({ share, value, isJoined }) => `${isJoined ? "L" : "M"}${x(share)} ${y(value)}`,
  );
  const tickText = (tick) =>
    (tick === ceiling && values.at(-1) > tick ? "≥" : "") + (tick ? duration(tick) : "0");
  const labels = points.length
    ? ticks.map((tick) => label(tickText(tick), left - 6, Number(y(tick)) + 4, "end"))
    : [label("No requests in this time", x(0.5), y(0.7 * ceiling), "middle")];
  const chart = shape(
    "svg",
    { role: "img", "aria-label": `${plot.title}, over time` },
    shape("path", {
      class: "grid",
      d: ticks.map((tick) => `M${left} ${y(tick)}H${right}`).join(""),
    }),
    shape("path", {
      class: "dots",
      d: dots.map(({ share, value }) => `M${x(share)} ${y(value)}h0`).join(""),
    }),
    shape("path", { class: "median", d: line.join("") }),
    ...labels,
    label(`${spanS / 60} min ago`, left, FRAME.height - 4, "start"),
    label("now", right, FRAME.height - 4, "end"),
  );
  setChildren(card, [heading, chart]);
}

/** One for each slice of time that has requests. The line breaks after two that have none. */
function medians(points) {
  const slices = new Map();
  for (const point of points) {
    if (!slices.has(point.slice)) slices.set(point.slice, []);
    slices.get(point.slice).push(point);
  }
  return [...slices].map(([slice, members], index) => ({
    share: sum(members, (point) => point.share) / members.length,
    value: percentile(ascending(members.map((point) => point.value)), 0.5),
    isJoined: index > 0 && (slices.has(slice - 1) || slices.has(slice - 2)),
  }));
}

/** To a number whose half is round too. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 3, 4, 6, 8].find((step) => step * unit >= value) ?? 10);
}
