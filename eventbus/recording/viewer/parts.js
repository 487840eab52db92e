// The selected run's picture: a stacked bar of tokens for each model call, by part, as `eventbus explain` splits them.

// From the bottom of a bar. A tool's results come between the conversation and the rest.
const PART_ORDER = ["tool definitions", "system", "user", "assistant", "tool", "other", "output"];
// Further tools share one colour.
const TOOL_COLOURS = 4;
const MIN_BAR_WIDTH = 2;
const pictures = new WeakMap();
let drawnBars = {};

function pictureOf(run) {
  if (!run?.picture) return null;
  if (!pictures.has(run)) {
    const [names, costs, bars] = run.picture;
    const parts = names.map((name, column) => {
      const tokens = bars.reduce((sum, bar) => sum + bar[1][column], 0);
      return { name, column, tokens, units: toUnits(costs[column]), kind: name.replace(/:.*/s, "") };
    });
    parts.sort((one, other) => Number(other.units - one.units) || other.tokens - one.tokens);
    const tools = parts.filter(({ kind }) => kind === "tool");
    for (const part of parts) {
      const name = part.kind === "tool" ? `tool-${Math.min(tools.indexOf(part), TOOL_COLOURS)}` : part.kind.split(" ").at(-1);
      part.colour = `var(--part-${PART_ORDER.includes(part.kind) ? name : "other"})`;
    }
    const calls = bars.map(([row, tokens, cached, loss], at) => ({ row, tokens, cached, loss, at, size: sumOf(tokens) }));
    const stack = parts.toSorted((one, other) => PART_ORDER.indexOf(one.kind) - PART_ORDER.indexOf(other.kind));
    const tallest = calls.reduce((most, { size }) => Math.max(most, size), 1);
    pictures.set(run, { parts, stack, calls, tallest, byRow: new Map(calls.map((call) => [call.row, call])) });
  }
  return pictures.get(run);
}

const sumOf = (counts) => counts.reduce((sum, count) => sum + count, 0);
const withCached = (tokens, cached) => formatCount(tokens) + (cached ? ` (${formatCount(cached)} cached)` : "");

// For the details of a call.
function partsTable(node) {
  const picture = pictureOf(node.run);
  const call = picture?.byRow.get(node.index);
  if (!call) return null;
  const parts = picture.stack.filter(({ column }) => call.tokens[column]);
  const rows = parts.map(({ name, column }) => figure(name, withCached(call.tokens[column], call.cached[column])));
  return table([...rows, figure("Cache loss", call.loss)]);
}

function describeCall({ at, size, cached, loss }) {
  return `Call ${formatCount(at + 1)}: ${loss ?? `${counted(size, "token")}, ${formatCount(sumOf(cached))} cached`}`;
}

// One gradient for a whole stack, so that a long run is few elements. The cached tokens of each part are pale.
function stackOf(call, stack) {
  let reached = 0;
  const band = (colour, tokens) =>
    tokens ? `${colour} ${percentOf(reached, call.size)} ${percentOf((reached += tokens), call.size)}` : [];
  const bands = stack.flatMap(({ colour, column }) => [
    band(`color-mix(in srgb, ${colour} var(--pale), var(--page))`, call.cached[column]),
    band(colour, call.tokens[column] - call.cached[column]),
  ]);
  return `linear-gradient(to top, ${bands.flat().join(", ")})`;
}

function callBar(run, call, { stack, tallest }, readout) {
  const fill = element("i");
  Object.assign(fill.style, { height: percentOf(call.size, tallest), backgroundImage: stackOf(call, stack) });
  const bar = button(call.loss ? "call-bar lost" : "call-bar", fill, () => select(run, run.nodes[call.row]));
  bar.ariaLabel = describeCall(call);
  bar.onpointerenter = () => (readout.textContent = bar.ariaLabel);
  return Object.assign(bar, { call });
}

function legendView({ parts, calls }) {
  const entry = (className, label, amount, colour) => {
    const swatch = element("i", className);
    if (colour) swatch.style.background = colour;
    return element("span", "", swatch, element("span", "name", label), amount && element("b", "", amount));
  };
  const amount = ({ units, tokens }) => (parts[0].units ? units && formatCost(units) : formatCount(tokens));
  const entries = batched(parts, (part) => entry("", part.name, amount(part), part.colour), 10, 100);
  const cached = calls.some((call) => sumOf(call.cached)) && entry("pale", "pale: cached");
  return element("div", "legend", entries, cached, calls.some((call) => call.loss) && entry("lost", "cache lost"));
}

// A run with more calls than there is room for shows the stretch that has the selected one.
function drawBars(run, picture, first, count) {
  const { calls, tallest } = picture;
  const readout = element("span", "readout");
  const bars = calls.slice(first, first + count).map((call) => callBar(run, call, picture, readout));
  const plot = element("div", "call-bars", bars);
  plot.onpointerleave = () => drawParts(drawn.run, drawn.node);
  const turn = (label, at) => calls[at] && button("link", label, () => select(run, run.nodes[calls[at].row]));
  const line = element("div", "line", readout, turn("Earlier", first - 1), turn("Later", first + count));
  const losses = calls.filter((call) => call.loss).length;
  const facts = [counted(calls.length, "call"), `up to ${counted(tallest, "token")}`, losses && `cache lost in ${losses}`];
  const [summary, body] = byId("parts").children;
  summary.replaceChildren(element("h3", "", "Tokens by part"), element("span", "note", facts.filter(Boolean).join(" · ")));
  body.replaceChildren(plot, line, legendView(picture));
  drawnBars = { run, first, count, bars, readout };
}

function drawParts(run, node) {
  const [panel, picture] = [byId("parts"), pictureOf(run)];
  const hasFocus = panel.lastChild.contains(document.activeElement);
  panel.hidden = !picture;
  if (!picture) return hasFocus && byId("spans").focus();
  const selected = picture.byRow.get(node?.index);
  const count = Math.max(1, Math.floor((byId("trace").clientWidth - 28) / MIN_BAR_WIDTH));
  const at = selected?.at ?? (drawnBars.run === run ? drawnBars.first : 0);
  const first = at - (at % count);
  if (drawnBars.run !== run || drawnBars.first !== first || drawnBars.count !== count) drawBars(run, picture, first, count);
  const { bars, readout } = drawnBars;
  const current = bars[at - first];
  for (const bar of bars) {
    bar.tabIndex = bar === current ? 0 : -1;
    bar.ariaCurrent = bar.call === selected ? "true" : null;
  }
  const told = selected ?? picture.calls.find((call) => call.loss);
  readout.textContent = told ? describeCall(told) : "An estimate, from the sizes of the messages.";
  if (hasFocus) current.focus();
}

function focusParts() {
  if (!pictureOf(drawn.run)) return;
  if (view.isOverview) showOverview(false);
  showRunList(false);
  byId("parts").open = true;
  const bar = drawnBars.bars.find(({ tabIndex }) => tabIndex === 0);
  bar.focus();
  bar.click();
}

function actionInParts(key, { call }) {
  if (!call) return null;
  const { calls } = pictureOf(drawn.run);
  const step = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity }[key];
  if (step) return () => moveTo(drawn.run.nodes[calls[Math.min(Math.max(call.at + step, 0), calls.length - 1)].row]);
  return key === "ArrowDown" && focusContent;
}

// In a low window the spans need the room more.
function setUpParts() {
  const isLow = matchMedia("(max-height: 640px)");
  isLow.onchange = () => (byId("parts").open = !isLow.matches);
  isLow.onchange();
}
