// The keyboard.

const focusSpans = () => byId("spans").focus();

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
}

function clearSearch() {
  if (view.q) filter({ q: "" });
  showRunList(false);
  focusSpans();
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
    e: () => spanList.items.length && moveTo(nextNode(view.run, (node) => node.state === "error")),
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
  return () => {
    showRunList(false);
    focusSpans();
  };
}

function actionInSpans(key, target) {
  const { node } = view;
  if (!spanList.items.length) return null;
  const rows = rowsFor(key, spanList);
  if (rows) return () => moveTo(spanList.neighbour(rows));
  const isOpen = node.children.length && !node.folded;
  return {
    ArrowLeft: () =>
      isOpen && !search.text ? setFolded(node, true) : node.parent ? moveTo(node.parent) : byId("runs").focus(),
    ArrowRight: () => (isOpen ? moveTo(spanList.neighbour(1)) : setFolded(node, false)),
    Enter: target === byId("spans") && (() => byId("details").focus()),
  }[key];
}

function actionFor(key, target) {
  if (key === "Escape") return clearSearch;
  if (target === byId("search")) return key === "Enter" || key === "ArrowDown" ? focusSpans : null;
  if (target instanceof HTMLSelectElement) return null;
  if (ANYWHERE.has(key) || byId("details").contains(target)) return ANYWHERE.get(key);
  return target === byId("runs") ? actionInRuns(key) : actionInSpans(key, target);
}

document.addEventListener("keydown", (press) => {
  const isShortcut = press.metaKey || ((press.ctrlKey || press.altKey) && !press.getModifierState("AltGraph"));
  const action = !isShortcut && !press.isComposing && actionFor(press.key, press.target);
  if (action) {
    press.preventDefault();
    action();
  }
});
