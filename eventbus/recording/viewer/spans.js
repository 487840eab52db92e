// The selected run: its summary, and the waterfall of its spans.

const MAX_INDENT = 12;
// In a shorter run, the costliest and the slowest span are plain to see.
const MIN_SPANS_FOR_LEADS = 10;

const colouring = (node) => ({ kind: node.isPaid ? "llm" : node.kind, state: node.state });
const kindBadge = (node) => markedSpan("kind", node.kind);
const stateBadge = (node) => markedSpan(node.badge === "root cause" ? "state cause" : "state", node.badge);

// A run may match by its summary alone, and then none of its spans is hidden.
const isNarrowed = (run) => Boolean(search.text) && run.nodes.some((node) => search.inNode(node));

function drawSpanRow(node) {
  const { run, children } = node;
  const isFolded = search.folded.has(node);
  const fold = element("span", "fold", children.length && (isFolded ? "▸" : "▾"));
  const note = isFolded ? `${formatCount(countInside(node))} folded` : node.badge !== "root cause" && node.note;
  const label = element("div", "line", fold, kindBadge(node), markedSpan("name", node.name), stateBadge(node));
  if (node.origin) label.append(markedSpan("origin", node.origin));
  label.append(element("span", "note", markedSpan("", note)));
  label.title = `${node.name}  ${node.note}`;
  label.style.setProperty("--depth", Math.min(node.depth, MAX_INDENT));
  const bar = element("div", `bar ${node.length === null ? "point" : (node.origin ?? "")}`);
  const share = (nanoseconds) => `${Math.min(Math.max((100 * nanoseconds) / (run.length || 1), 0), 100)}%`;
  bar.style.left = share(node.at);
  if (node.length !== null) bar.style.width = share(node.length);
  const cost = element(
    "span",
    children.length && !node.isPaid ? "end cost sum" : "end cost",
    search.marked(shortCost(node.cost)),
  );
  cost.title = node.cost;
  const row = element(
    "div",
    "row",
    label,
    element("div", "track", bar),
    element("span", "end", search.marked(node.duration)),
    cost,
  );
  row.classList.toggle("context", "narrowed" in byId("spans").dataset && !search.inNode(node));
  row.role = "treeitem";
  row.ariaLevel = node.depth + 1;
  if (children.length) row.ariaExpanded = String(!isFolded);
  return withData(row, colouring(node));
}

function countInside(node) {
  const { nodes } = node.run;
  const first = nodes.indexOf(node) + 1;
  let next = first;
  while (nodes[next]?.depth > node.depth) next++;
  return next - first;
}

// The selected span is among them whether it matches or not.
function matchingNodes(run, selected) {
  if (!isNarrowed(run)) return run.nodes;
  const wanted = new Set();
  for (let node of [selected, ...run.nodes.filter((one) => search.inNode(one))]) {
    for (; node && !wanted.has(node); node = node.parent) wanted.add(node);
  }
  return run.nodes.filter((node) => wanted.has(node));
}

function outsideFolds(nodes) {
  let foldedDepth = Infinity;
  return nodes.filter((node) => {
    if (node.depth > foldedDepth) return false;
    foldedDepth = search.folded.has(node) ? node.depth : Infinity;
    return true;
  });
}

function drawSpans(run, selected) {
  for (let above = selected?.parent; above; above = above.parent) search.folded.delete(above);
  const nodes = run ? matchingNodes(run, selected) : [];
  const hidden = run ? run.size - nodes.length : 0;
  byId("hidden").hidden = !hidden;
  if (hidden)
    byId("hidden-count").textContent = `The search hides ${formatCount(hidden)} of ${counted(run.size, "span")}.`;
  byId("spans").toggleAttribute("data-narrowed", Boolean(run) && isNarrowed(run));
  spanList.show(outsideFolds(nodes), selected);
}

function drawAxis(run) {
  const length = run?.length || 1;
  const track = element("div", "track");
  // As wide as the run's longest label, so that rows line up.
  const widest = (label) => (run?.nodes ?? []).reduce((most, node) => Math.max(most, label(node).length), 0);
  byId("trace").style.setProperty(
    "--time",
    widest((node) => node.duration),
  );
  byId("trace").style.setProperty(
    "--cost",
    widest((node) => shortCost(node.cost)),
  );
  byId("axis").replaceChildren(track);
  const rough = length / Math.max(2, track.clientWidth / 58);
  const unit = [3.6e12, 6e10].find((size) => rough >= size) ?? 1;
  const power = unit * 10 ** Math.floor(Math.log10(rough / unit));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size >= rough);
  for (let at = 0; run?.length && at < length * 0.97; at += step) {
    track.appendChild(element("span", "", formatOffset(at))).style.left = `${(100 * at) / length}%`;
  }
  byId("spans").style.setProperty("--step", `${(100 * step) / length}%`);
}

// The next span after the selected one that passes the test, going round.
function nextNode(run, test) {
  const next = run.nodes.indexOf(view.node) + 1;
  return [...run.nodes.slice(next), ...run.nodes.slice(0, next)].find(test);
}

function verdictBadge(run) {
  const label = search.marked(run.verdict);
  if (run.verdict === "ok" || !(run.cause || run.failed)) return element("span", "state", label);
  const findIt = () => run.cause ?? nextNode(run, (node) => node.isInVerdict);
  return button("state", label, () => select(run, findIt()), "Go there");
}

function causeButton(run) {
  const message = run.cause.fields["exception.message"];
  const said = typeof message === "string" && message !== MASK && markedSpan("note", message.slice(0, 300));
  const label = [element("b", "", search.marked(run.causeTitle)), markedSpan("", run.causeText), said];
  const cause = button("", label, () => select(run, run.cause), run.causeText);
  cause.id = "cause";
  return withData(cause, { state: run.cause.state });
}

function feedbackButton(run, feedback) {
  const node = run.nodes[feedback[0]];
  const { comment } = node.fields;
  const said = typeof comment === "string" && comment !== MASK && markedSpan("comment", comment.slice(0, 200));
  return button("chip feedback", [markedSpan("", feedbackLabel(feedback)), said], () => select(run, node), "Feedback");
}

function leadButton(run, name) {
  const node = run.lead(name);
  const label = [element("b", "", name), element("span", "name", node.name), element("span", "", run.leads[name][1])];
  return button("lead", label, () => select(run, node), `Go to the ${name} span (${name[0]})`);
}

const emptyView = () => element("div", "empty", allRuns.length ? "No run matches." : "There are no runs.");

function drawSummary(run) {
  const panel = byId("run-summary");
  if (panel.contains(document.activeElement)) byId("spans").focus();
  if (!run) return panel.replaceChildren(emptyView());
  const link = hasAddress && copyButton("Copy link", currentLink, "Copy the address of this run, span and search");
  const title = element("div", "title", element("h2", "", search.marked(run.name)), verdictBadge(run), link);
  const chips = [
    ...run.tags
      .slice(0, 30)
      .map((tag) => button("chip", search.marked(tag), () => filterByTag(tag), "List the runs with this tag")),
    ...run.feedback.slice(0, 10).map((feedback) => feedbackButton(run, feedback)),
  ];
  const leads = run.size < MIN_SPANS_FOR_LEADS ? [] : Object.keys(run.leads).map((name) => leadButton(run, name));
  const extras = [element("div", "chips", chips), element("div", "leads", leads)].filter((part) => part.firstChild);
  const parts = [
    withData(title, { state: run.look }),
    element("div", "facts", search.marked([run.started, run.duration, run.usage].filter(Boolean).join(" · "))),
    extras.length && element("div", "extras", extras),
    run.cause && causeButton(run),
  ];
  panel.replaceChildren(...parts.filter(Boolean));
}
