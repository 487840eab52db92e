// The keyboard.

// What is in front gets the focus, which in a narrow window may first have to come out from behind the list of runs.
function focusContent() {
  showRunList(false);
  byId(view.isOverview ? "overview" : "spans").focus();
}

function clearSearch() {
  if (view.q) filter({ q: "" });
  else if (view.isOverview) showOverview(false);
  focusContent();
}

function leaveSearch() {
  wantsResult = true;
  if (view.isOverview) showOverview(false);
  focusContent();
}

const moveInRuns = (rows) => runList.items.length && select(runList.neighbour(rows), undefined, "runs");
const moveTo = (node) => node && select(node.run, node, "spans");

const ANYWHERE = new Map(
  Object.entries({
    "/": () => byId("search").select(),
    "[": () => moveInRuns(-1),
    "]": () => moveInRuns(1),
    f: () => byId("failures").click(),
    t: switchTheme,
    o: () => showOverview(!view.isOverview),
    e: () => drawn.run && moveTo(nextNode(drawn.run, (node) => node.state === "error")),
    c: () => moveTo(drawn.run?.lead("costliest")),
    b: focusParts,
    s: () => moveTo(drawn.run?.lead("slowest")),
  }),
);

function rowsFor(key, { pageSize }) {
  return {
    ArrowDown: 1,
    j: 1,
    ArrowUp: -1,
    k: -1,
    PageDown: pageSize,
    PageUp: -pageSize,
    End: Infinity,
    Home: -Infinity,
  }[key];
}

function actionInRuns(key) {
  const rows = rowsFor(key, runList);
  if (rows) return () => moveInRuns(rows);
  if (key !== "ArrowRight" && key !== "Enter") return null;
  return focusContent;
}

function actionInSpans(key, target) {
  const { node } = view;
  if (!spanList.items.length) return null;
  const rows = rowsFor(key, spanList);
  if (rows) return () => moveTo(spanList.neighbour(rows));
  const isOpen = node.children.length && !search.folded.has(node);
  return {
    ArrowLeft: () => (isOpen ? setFolded(node, true) : node.parent ? moveTo(node.parent) : byId("runs").focus()),
    ArrowRight: () => (isOpen ? moveTo(spanList.neighbour(1)) : setFolded(node, false)),
    Enter: (target === byId("spans") || target === document.body) && (() => byId("details").focus()),
  }[key];
}

function actionFor(key, target) {
  if (key === "Escape") return clearSearch;
  if (target === byId("search")) return key === "Enter" || key === "ArrowDown" ? leaveSearch : null;
  // A dropdown takes letters, to pick a choice by its name.
  if (target instanceof HTMLSelectElement) return /^[/[\]]$/.test(key) && ANYWHERE.get(key);
  if (ANYWHERE.has(key) || byId("details").contains(target)) return ANYWHERE.get(key);
  if (byId("parts").contains(target)) return actionInParts(key, target);
  if (target === byId("runs")) return actionInRuns(key);
  return !view.isOverview && actionInSpans(key, target);
}

document.addEventListener("keydown", (press) => {
  const isShortcut = press.metaKey || ((press.ctrlKey || press.altKey) && !press.getModifierState("AltGraph"));
  const action = !isShortcut && !press.isComposing && actionFor(press.key, press.target);
  if (action) {
    press.preventDefault();
    action();
  }
});
