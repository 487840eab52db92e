// What is selected and filtered, and the two ways to change that: select() and filter().

// The run and the span are remembered while a filter leaves nothing to show.
const view = { ...NO_FILTERS, sort: "oldest", run: undefined, node: undefined };
let drawn = {};
let nextSlice;

function firstNode(run) {
  if (!isNarrowed(run) || (run.cause && search.inNode(run.cause))) return run.cause ?? run.nodes[0];
  return run.nodes.find((node) => search.inNode(node));
}

function draw(run, node) {
  if (run) Object.assign(view, { run, node: (node ??= run === view.run ? view.node : firstNode(run)) });
  const isNewSearch = drawn.search !== search;
  if (isNewSearch || drawn.run !== run) {
    drawSummary(run);
    drawAxis(run);
  }
  runList.select(run);
  drawSpans(run, node);
  if (isNewSearch || drawn.node !== node) drawDetails(node);
  drawn = { run, node, search };
}

// `step` names the kind of change, for the history.
function select(run, node, step) {
  byId("missing").hidden = true;
  draw(run, node);
  writeAddress(step);
}

function setFolded(node, folded) {
  node.folded = folded && node.children.length > 0;
  select(node.run, node, "spans");
}

// A long search goes on in slices, and the next change of the filters ends it.
function listRuns(changes, done) {
  Object.assign(view, changes);
  if (byId("search").value !== view.q) byId("search").value = view.q;
  byId("failures").checked = view.failures;
  for (const name of ["outcome", "tag", "sort"]) byId(name).value = view[name];
  const earlier = search;
  if (view.q.trim() !== search.text) search = new Search(view.q.trim());
  const finding = search.findRuns(filteredRuns(view), earlier);
  clearTimeout(nextSlice);
  (function slice() {
    const { done: isDone, value } = finding.next();
    if (!isDone) {
      byId("run-count").textContent = `Searching… ${Math.round(100 * value)}%`;
      nextSlice = setTimeout(slice);
      return;
    }
    runList.items = value;
    drawRunCount(value);
    done(value);
  })();
}

const firstRun = (runs) => (view.sort === "oldest" && runs.find((run) => run.causeTitle)) || runs[0];

function filter(changes, step) {
  listRuns(changes, (runs) => {
    const run = runs.includes(view.run) && !changes.sort ? view.run : changes.sort ? runs[0] : firstRun(runs);
    const staysPut = run === view.run && (!changes.q || !isNarrowed(run) || search.inNode(view.node));
    select(run, run && (staysPut ? view.node : firstNode(run)), step);
  });
}

function followAddress() {
  const { filters, run, node, missing } = readAddress();
  byId("missing").hidden = !missing;
  byId("missing").textContent = missing && `The link names a ${missing} that is not in this page.`;
  listRuns(filters, (runs) => {
    const shown = runs.includes(run) ? run : firstRun(runs);
    draw(shown, shown && ((shown === run && node) || firstNode(shown)));
  });
}

// A narrow window has room for the list of runs or for one run.
function showRunList(isShown) {
  document.body.classList.toggle("listing", isShown);
  byId("open-runs").ariaExpanded = String(isShown);
}

const spanList = new VirtualList(byId("spans"), drawSpanRow, (node, target) => {
  if (target.matches(".fold") && node.children.length) setFolded(node, !node.folded);
  else select(node.run, node);
});
const runList = new VirtualList(byId("runs"), drawRunRow, (run, target) => {
  showRunList(false);
  select(run, target.closest(".verdict") ? (run.cause ?? nextNode(run, (node) => node.isInVerdict)) : undefined);
});

setUpRunList();
byId("search").oninput = ({ target }) => filter({ q: target.value }, "typing");
byId("failures").onchange = ({ target }) => filter({ failures: target.checked });
for (const name of ["outcome", "tag", "sort"]) byId(name).onchange = ({ target }) => filter({ [name]: target.value });
byId("clear").onclick = () => {
  filter(NO_FILTERS);
  byId("runs").focus();
};
byId("unhide").onclick = clearSearch;
byId("theme").onclick = switchTheme;
byId("open-runs").onclick = () => showRunList(!document.body.classList.contains("listing"));
byId("source").textContent = `${about.title} · ${counted(about.eventCount, "event")}`;
byId("left-out").hidden = !about.leftOut;
byId("left-out").prepend(about.leftOut);
document.title = `${about.title} · eventbus`;
addEventListener("popstate", followAddress);
addEventListener("resize", () => drawAxis(drawn.run));
followAddress();
