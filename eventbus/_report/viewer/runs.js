// The list of runs, and the controls that filter and sort it.

const MARKS = { ok: "✓", error: "✕", stopped: "■", unknown: "·" };
const ORDERS = {
  oldest: () => 0,
  newest: (one, other) => Number(other.began - one.began),
  slowest: (one, other) => other.durationNs - one.durationNs,
  costliest: (one, other) => (other.dollars ?? -1) - (one.dollars ?? -1),
};
const spansDays = new Set(allRuns.map((run) => run.started.slice(0, 10))).size > 1;
const hasHints = allRuns.some((run) => run.hint);
const hasChips = allRuns.some((run) => run.tags.length || run.feedback.length);

function drawRunRow(run) {
  const state = run.look;
  const time = run.started.slice(spansDays ? 5 : 11, 19);
  const mark = element("span", "mark", MARKS[state] ?? "!");
  const cost = markedSpan("cost", shortCost(run.cost));
  const verdict = markedSpan("verdict", run.verdict.replace("ok, ", ""));
  const chips = [
    ...run.feedback.slice(0, 3).map((one) => markedSpan("chip feedback", feedbackLabel(one))),
    ...run.tags.slice(0, 10).map((tag) => markedSpan("chip", tag)),
  ];
  const row = element(
    "div",
    "row",
    element("div", "line", mark, markedSpan("name", run.name), markedSpan("end", run.duration), cost),
    element("div", "line", markedSpan("time", time), verdict),
    hasHints && element("div", "line", markedSpan("hint", run.hint)),
    hasChips && element("div", "line", chips),
  );
  row.role = "option";
  row.title = [run.name, run.verdict, run.hint, run.tags.join(", ")].filter(Boolean).join("\n");
  return withData(row, { state });
}

function fillChoices(select, values) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  for (const value of [...counts.keys()].sort())
    select.add(new Option(`${value} (${formatCount(counts.get(value))})`, value));
  select.hidden = !counts.size;
}

function setUpRunList() {
  fillChoices(
    byId("outcome"),
    allRuns.map((run) => run.outcome),
  );
  fillChoices(
    byId("tag"),
    allRuns.flatMap((run) => run.tags),
  );
  byId("runs").style.setProperty("--row", `${52 + 19 * hasHints + 22 * hasChips}px`);
}

function filteredRuns({ failures, outcome, tag, sort }) {
  const isWanted = (run) =>
    (!failures || run.failed) && (!outcome || run.outcome === outcome) && (!tag || run.tags.includes(tag));
  return allRuns.filter(isWanted).sort(ORDERS[sort]);
}

function drawRunCount(runs) {
  const total = counted(allRuns.length, "run");
  const count = runs.length < allRuns.length ? `${formatCount(runs.length)} of ${total}` : total;
  byId("run-count").textContent = byId("open-runs").textContent = count;
  byId("clear").hidden = runs.length === allRuns.length;
}
