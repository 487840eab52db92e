const recording = JSON.parse(byId("data").textContent);
const MARKS = { ok: "✓", error: "✕", unknown: "·" };
const MAX_INDENT = 12;
let query = "";

for (const run of recording.runs) {
  // Nodes come depth first, so a node's parent is the latest one a level up.
  const path = [];
  for (const node of run.nodes) {
    path[node.depth] = node;
    node.parent = path[node.depth - 1];
    if (node.parent) node.parent.hasChildren = true;
  }
  run.cause = run.nodes[run.cause];
}

const kindBadge = (node) => element("span", "kind", node.kind);

function stateBadge(node, run) {
  if (node === run.cause && node.state === "error") return element("span", "state cause", "root cause");
  return node.state !== "ok" && node.state !== "unknown" && element("span", "state", node.state);
}

function valuesOf(value) {
  return typeof value === "object" && value ? Object.values(value).map(valuesOf).join("\n") : String(value);
}

function matches(node) {
  node.haystack ??= valuesOf([node.kind, node.name, node.state, node.span, node.events.map(([, event]) => event)])
    .toLowerCase();
  return node.haystack.includes(query);
}

function drawRunRow(run) {
  const mark = element("span", "mark", run.state === "ok" && run.failed ? "!" : (MARKS[run.state] ?? "!"));
  const row = element(
    "div",
    "row",
    element("div", "line", mark, element("span", "name", run.name), element("span", "end", run.duration)),
    element("div", "line", element("span", "note", run.started.slice(11, 19), " · ", run.verdict.replace("ok, ", ""))),
  );
  row.role = "option";
  return withData(row, { state: run.state === "ok" && run.failed ? "recovered" : run.state });
}

function drawSpanRow(node) {
  const run = runList.selected;
  const fold = element("span", "fold", node.hasChildren && (node.folded && !query ? "▸" : "▾"));
  fold.onclick = (click) => {
    click.stopPropagation();
    setFolded(node, !node.folded);
  };
  const name = element("span", "name", node.name);
  const label = element("div", "line", fold, kindBadge(node), name, stateBadge(node, run));
  if (node !== run.cause) label.append(element("span", "note", node.note));
  label.title = `${node.name}  ${node.note}`;
  label.style.paddingLeft = `${10 + Math.min(node.depth, MAX_INDENT) * 14}px`;
  const bar = element("div", node.length === null ? "bar point" : "bar");
  bar.style.left = `${(100 * node.at) / (run.length || 1)}%`;
  if (node.length !== null) bar.style.width = `${(100 * node.length) / (run.length || 1)}%`;
  const className = query && !matches(node) ? "row context" : "row";
  const row = element("div", className, label, element("div", "track", bar), element("span", "end", node.duration));
  row.role = "treeitem";
  row.ariaLevel = node.depth + 1;
  if (node.hasChildren) row.ariaExpanded = String(!node.folded);
  return withData(row, { kind: node.kind, state: node.state });
}

function visibleNodes(run) {
  if (!query) return run.nodes.filter((node) => !(node.hidden = node.parent?.hidden || node.parent?.folded));
  const wanted = new Set();
  for (let node of run.nodes.filter(matches)) {
    for (; node && !wanted.has(node); node = node.parent) wanted.add(node);
  }
  return run.nodes.filter((node) => wanted.has(node));
}

function reveal(node) {
  for (let above = node.parent; above; above = above.parent) above.folded = false;
  spanList.show(visibleNodes(runList.selected), node);
}

function setFolded(node, folded) {
  node.folded = folded && node.hasChildren;
  reveal(node);
}

function drawAxis(run) {
  const length = run?.length || 1;
  const rough = length / 6;
  const unit = [3.6e6, 6e4].find((size) => rough >= size) ?? 1;
  const power = unit * 10 ** Math.floor(Math.log10(rough / unit));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size >= rough);
  const track = element("div", "track");
  for (let at = 0; run?.length && at < length * 0.97; at += step) {
    track.appendChild(element("span", "", formatOffset(at))).style.left = `${(100 * at) / length}%`;
  }
  byId("axis").replaceChildren(track);
  byId("spans").style.setProperty("--step", `${(100 * step) / length}%`);
}

function drawSummary(run) {
  if (!run) return [element("div", "empty", "No run matches.")];
  const title = element("div", "line", element("h2", "", run.name), element("span", "state", run.verdict));
  const facts = element("div", "note", [run.started, run.duration, run.usage].filter(Boolean).join(" · "));
  const parts = [withData(title, { state: run.state }), facts];
  if (run.cause) {
    const cause = button(element("b", "", run.causeTitle), () => reveal(run.cause));
    cause.append(element("span", "", run.causeText));
    cause.id = "cause";
    cause.title = run.causeText;
    parts.push(withData(cause, { state: run.cause.state }));
  }
  return parts;
}

function showRun(run) {
  byId("run-summary").replaceChildren(...drawSummary(run));
  drawAxis(run);
  if (run) reveal((query ? run.nodes.find(matches) : run.cause) ?? run.nodes[0]);
  else spanList.show([]);
}

function applyFilters() {
  query = byId("search").value.trim().toLowerCase();
  const onlyFailures = byId("failures").checked;
  const runs = recording.runs.filter((run) => (run.failed || !onlyFailures) && (!query || run.nodes.some(matches)));
  const total = counted(recording.runs.length, "run");
  byId("run-count").textContent = query || onlyFailures ? `${runs.length.toLocaleString("en")} of ${total}` : total;
  runList.show(runs, runList.selected ?? runs.find((run) => run.cause));
}

function selectNextError() {
  const nodes = query ? spanList.items : runList.selected.nodes;
  const next = nodes.indexOf(spanList.selected) + 1;
  const found = [...nodes.slice(next), ...nodes.slice(0, next)].find((node) => node.state === "error");
  if (found) reveal(found);
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
}

function actionFor(key, target) {
  const focusSpans = () => byId("spans").focus();
  if (key === "Escape") {
    return () => {
      byId("search").value = "";
      if (query) applyFilters();
      focusSpans();
    };
  }
  if (target === byId("search")) return key === "Enter" || key === "ArrowDown" ? focusSpans : null;
  const anywhere = {
    "/": () => byId("search").select(),
    "[": () => runList.select(runList.index - 1),
    "]": () => runList.select(runList.index + 1),
    f: () => byId("failures").click(),
    t: switchTheme,
    e: () => runList.selected && selectNextError(),
  };
  if (key in anywhere || byId("details").contains(target)) return anywhere[key];
  const list = target === byId("runs") ? runList : spanList;
  const page = list.pageSize;
  const moves = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity };
  if (key in moves) return () => list.select(list.index + moves[key]);
  if (list === runList) return { ArrowRight: focusSpans, Enter: focusSpans }[key];
  const node = spanList.selected;
  if (!node) return null;
  const isOpen = node.hasChildren && !node.folded;
  return {
    ArrowLeft: () => (isOpen && !query ? setFolded(node, true) : node.parent ? reveal(node.parent) : byId("runs").focus()),
    ArrowRight: () => (isOpen ? spanList.select(spanList.index + 1) : setFolded(node, false)),
    Enter: target === byId("spans") && (() => byId("details").focus()),
  }[key];
}

const spanList = new VirtualList(byId("spans"), 28, drawSpanRow, (node) => drawDetails(node, runList.selected));
const runList = new VirtualList(byId("runs"), 52, drawRunRow, showRun);

document.addEventListener("keydown", (press) => {
  const isShortcut = press.metaKey || ((press.ctrlKey || press.altKey) && !press.getModifierState("AltGraph"));
  const action = !isShortcut && actionFor(press.key, press.target);
  if (action) {
    press.preventDefault();
    action();
  }
});
byId("search").oninput = byId("failures").onchange = applyFilters;
byId("theme").onclick = switchTheme;
byId("source").textContent = `${recording.title} · ${counted(recording.eventCount, "event")}`;
document.title = `${recording.title} · eventbus`;
applyFilters();
