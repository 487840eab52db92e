// The list of runs.

const MARKS = { ok: "✓", error: "✕", stopped: "■", unknown: "·" };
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

byId("runs").style.setProperty("--row", `${52 + 19 * hasHints + 22 * hasChips}px`);
