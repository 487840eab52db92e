// What is selected and filtered, and the two ways to change that: select() and filter().

// The run and the span are remembered while a filter leaves nothing to show.
const view = { ...NO_FILTERS, sort: "oldest", isOverview: false, run: undefined, node: undefined };
let drawn = {};
// Set while a search is under way, if the reader wants its first result before the rest.
let wantsResult = false;
// Unlike a timer, a message has no least delay, and still lets a key press in first.
const slices = new MessageChannel();

function firstNode(run) {
  if (!isNarrowed(run) || (run.cause && search.inNode(run.cause))) return run.cause ?? run.nodes[0];
  return run.nodes.find((node) => search.inNode(node));
}

function draw(run, node) {
  if (run) Object.assign(view, { run, node: (node ??= run === view.run ? view.node : firstNode(run)) });
  const { isOverview } = view;
  const [isNewSearch, isNewView] = [drawn.search !== search, drawn.isOverview !== isOverview];
  document.body.classList.toggle("overview", isOverview);
  byId("open-overview").ariaPressed = String(isOverview);
  runList.select(isOverview ? undefined : run);
  if (isOverview) {
    if (isNewView || drawn.runs !== runList.items) drawOverview(runList.items);
  } else {
    if (isNewView || isNewSearch || drawn.run !== run) drawSummary(run);
    if (isNewView || drawn.run !== run) drawAxis(run);
    drawParts(run, node);
    drawSpans(run, node);
    if (isNewView || isNewSearch || drawn.node !== node) drawDetails(node);
  }
  drawn = { run, node, search, isOverview, runs: runList.items };
}

// `step` names the kind of change, for the history.
function show(run, node, step) {
  showNotices([]);
  draw(run, node);
  writeAddress(step);
}

function select(run, node, step) {
  view.isOverview = false;
  show(run, node, step);
}

function showOverview(isOverview) {
  view.isOverview = isOverview;
  showRunList(false);
  show(drawn.run, drawn.node);
  byId(isOverview ? "overview" : "spans").focus();
}

function showNotices(notices) {
  byId("missing").hidden = !notices.length;
  byId("missing").textContent = notices.join(" ");
}

function setFolded(node, isFolded) {
  search.folded[isFolded && node.children.length ? "add" : "delete"](node);
  select(node.run, node, "spans");
}

// A long search goes on in slices, and the next change of the filters ends it.
function listRuns(changes, done) {
  Object.assign(view, changes);
  drawControls();
  const text = view.q.trim();
  const next = text === search.text ? search : text ? new Search(text) : NO_SEARCH;
  const list = (then) => {
    search = next;
    runList.items = search.runs.filter((run) => passes(run, view)).sort(ORDERS[view.sort]);
    drawCounts(runList.items);
    then(runList.items);
  };
  let finish = done;
  wantsResult = false;
  const slice = () => {
    const { done: isDone, value } = next.finding.next();
    document.body.ariaBusy = String(!isDone);
    slices.port1.onmessage = isDone ? null : slice;
    if (isDone) return list(finish);
    if (wantsResult && next.runs.some((run) => passes(run, view))) {
      list(done);
      // The reader may have moved on from that result by the time the rest are listed.
      [wantsResult, finish] = [false, () => draw(drawn.run, drawn.node)];
    }
    byId("run-count").textContent = byId("open-runs").textContent = `Searching… ${Math.round(100 * value)}%`;
    slices.port2.postMessage(null);
  };
  slice();
}

const firstRun = (runs) => (view.sort === "oldest" && runs.find((run) => run.causeTitle)) || runs[0];

function filter(changes, step) {
  listRuns(changes, (runs) => {
    const run = runs.includes(view.run) && !changes.sort ? view.run : changes.sort ? runs[0] : firstRun(runs);
    const staysPut = run === view.run && (!changes.q || !isNarrowed(run) || search.inNode(view.node));
    show(run, run && (staysPut ? view.node : firstNode(run)), step);
  });
}

// A link's run or span matters more than its filters.
function followAddress() {
  const { filters, run, node, notices } = readAddress();
  const land = (runs) => {
    const shown = run ?? firstRun(runs);
    showNotices(notices);
    draw(shown, shown && (node ?? firstNode(shown)));
  };
  listRuns(filters, (runs) => {
    if (!run || runs.includes(run)) return land(runs);
    notices.push("The link's filters hid its run, so they were cleared.");
    listRuns(NO_FILTERS, land);
  });
}

function drawWidths() {
  drawAxis(drawn.run);
  drawParts(drawn.run, drawn.node);
}

// A narrow window has room for the list of runs or for one run.
function showRunList(isShown) {
  document.body.classList.toggle("listing", isShown);
  byId("open-runs").ariaExpanded = String(isShown);
}

const spanList = new VirtualList(byId("spans"), drawSpanRow, (node, target) => {
  if (target.matches(".fold") && node.children.length) setFolded(node, !search.folded.has(node));
  else select(node.run, node);
});
const runList = new VirtualList(byId("runs"), drawRunRow, (run, target) => {
  showRunList(false);
  select(run, target.closest(".verdict") ? (run.cause ?? nextNode(run, (node) => node.isInVerdict)) : undefined);
});

setUpFilters();
setUpParts();
byId("open-overview").onclick = () => showOverview(!view.isOverview || document.body.classList.contains("listing"));
byId("unhide").onclick = clearSearch;
byId("theme").onclick = switchTheme;
byId("open-runs").onclick = () => showRunList(!document.body.classList.contains("listing"));
byId("source").textContent = `${about.title} · ${counted(about.eventCount, "event")}`;
byId("left-out").hidden = !about.leftOut;
byId("left-out").prepend(about.leftOut);
document.title = `${about.title} · eventbus`;
addEventListener("popstate", followAddress);
addEventListener("resize", () => (view.isOverview ? drawOverview(runList.items) : drawWidths()));
followAddress();
