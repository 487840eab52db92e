// The listed runs together: their total, and their cost over time, by model and by tag. A click there filters the list.

const TOP_ROWS = 8;
const MORE_ROWS = 100;
const [NO_MODEL, NO_TAG] = ["other costs", "none"];

// The rows of one table. A row with no `pick` stands for what has no model, or no such tag.
class Breakdown {
  #rows = new Map();

  constructor(title) {
    this.title = title;
  }

  row(key, label, pick) {
    if (!this.#rows.has(key)) this.#rows.set(key, { label, pick, total: new Total(), runs: 0 });
    return this.#rows.get(key);
  }

  // The parts of one run must come one after another.
  add(row, run, part) {
    row.runs += row.lastRun !== run;
    row.lastRun = run;
    if (part) row.total.add(part);
  }

  get rows() {
    const order = (one, other) =>
      !one.pick - !other.pick || Number(other.total.units - one.total.units) || other.runs - one.runs;
    return [...this.#rows.values()].sort(order);
  }
}

function byModel(runs) {
  const table = new Breakdown("model");
  for (const run of runs) {
    for (const share of sharesOf(run)) {
      const { model } = share;
      table.add(table.row(model, model ?? NO_MODEL, model && (() => filter({ model }))), run, share);
    }
  }
  return table;
}

// A table for each prefix, whose rows add up to the total. Tags without one share a table, and each has its whole runs.
function byTag(runs) {
  const tables = new Map();
  for (const run of runs) {
    for (const tag of run.tags) {
      const prefix = prefixOf(tag);
      if (!tables.has(prefix)) tables.set(prefix, new Breakdown(prefix.slice(0, -1) || "tag"));
    }
  }
  const tagRow = (table, tag) => table.row(tag, tag.slice(prefixOf(tag).length) || tag, () => filterByTag(tag));
  const fill = (table, prefix) => {
    const hasPrefix = (tag) => prefixOf(tag) === prefix;
    for (const run of runs) {
      const tags = run.tags.filter(hasPrefix);
      const isChosen = (tag) => !isShared(run) || hasTags([tag], view.tags.filter(hasPrefix));
      for (const tag of prefix ? tags.filter(isChosen) : tags) {
        table.add(tagRow(table, tag), run);
        if (!prefix || !run.shares.length) for (const part of costsOf(run)) table.add(tagRow(table, tag), run, part);
      }
      if (!prefix) continue;
      if (!tags.length && !run.shares.length) table.add(table.row(null, NO_TAG), run, run);
      for (const share of sharesOf(run)) {
        const tag = share.tags.find(hasPrefix);
        table.add(tag ? tagRow(table, tag) : table.row(null, NO_TAG), run, share);
      }
    }
    return table;
  };
  // A table is filled when it is shown, as there may be any number of them.
  return [...tables].map(
    ([prefix, table]) =>
      () =>
        fill(table, prefix),
  );
}

function shareRow({ label, pick, total, runs }, whole) {
  const bar = element("i", total.isPartial ? "partial" : "");
  bar.style.width = percentOf(total.units, whole.units);
  const cells = [
    element("span", "name", label),
    element("span", "note", counted(runs, "run")),
    element("span", "amount", String(total)),
    element("span", "meter", bar),
  ];
  return pick ? button("share", cells, pick, `List the runs with ${label}`) : element("div", "share rest", cells);
}

function tableOfShares(table, whole) {
  const rows = batched(table.rows, (row) => shareRow(row, whole), TOP_ROWS, MORE_ROWS);
  return rows.length > 0 && element("section", "panel", element("h3", "", `By ${table.title}`), rows);
}

function tile(label, figure, remark, action) {
  const parts = [element("span", "caption", label), element("b", "", figure), element("span", "note", remark)];
  return action ? button("panel tile", parts, action) : element("div", "panel tile", parts);
}

function tiles(runs, total) {
  const partial = runs.filter((run) => totalOf(costsOf(run)).isPartial).length;
  const failures = runs.filter((run) => run.failed).length;
  const durations = Float64Array.from(runs, (run) => run.durationNs).sort();
  const percentile = (rank) => formatOffset(durations[Math.ceil(rank * runs.length) - 1]);
  const costRemark = partial
    ? `${counted(partial, "run")} not fully priced`
    : `${formatCost(total.units / BigInt(runs.length))} a run`;
  const share = `${Number(((100 * failures) / runs.length).toPrecision(2))}% of the runs`;
  const all = runs.length < allRuns.length ? `of ${formatCount(allRuns.length)} in this page` : "all in this page";
  return element(
    "div",
    "tiles",
    tile("Cost", String(total), costRemark),
    tile("Runs", formatCount(runs.length), all),
    tile("With a failure", formatCount(failures), share, failures && (() => filter({ failures: !view.failures }))),
    tile("Median time", percentile(0.5), `${percentile(0.95)} at p95`),
  );
}

function drawOverview(runs) {
  const panel = byId("overview");
  if (panel.contains(document.activeElement)) panel.focus({ preventScroll: true });
  const chips = [
    view.q && filterChip(`“${view.q}”`, { q: "" }),
    view.failures && filterChip("failures", { failures: false }),
    view.outcome && filterChip(view.outcome, { outcome: "" }),
    ...filterChips(view.tags),
  ];
  const link = hasAddress && copyButton("Copy link", currentLink, "Copy the address of this overview and its filters");
  const title = element("div", "title", element("h2", "", "Overview"), chips, link);
  if (!runs.length) return panel.replaceChildren(title, emptyView());
  const total = totalOf(runs.flatMap(costsOf));
  const tables = batched([() => byModel(runs), ...byTag(runs)], (make) => tableOfShares(make(), total), 6, 6);
  const notes = [sharedNote(runs), about.leftOut && "The runs that did not fit are in none of these figures."].join(" ");
  const lacking = notes.trim() && element("div", "facts", notes);
  const chart = chartView(runs, panel.clientWidth - 160);
  const parts = [title, lacking, tiles(runs, total), chart, element("div", "tables", tables)];
  panel.replaceChildren(...parts.filter(Boolean));
}
