// The listed runs' cost and failures over time. A run counts in the period in which it began.

const [SECOND, MINUTE, HOUR, DAY] = [1e3, 6e4, 3.6e6, 8.64e7];
const PERIODS = [
  [SECOND, "second", [1, 5, 15]],
  [MINUTE, "minute", [1, 2, 5, 15, 30]],
  [HOUR, "hour", [1, 3, 6, 12]],
  [DAY, "day", [1, 2, 7, 30, 90, 365, 3650, 36500]],
].flatMap(([unit, noun, counts]) => counts.map((count) => ({ size: unit * count, name: counted(count, noun) })));
const MAX_COLUMNS = 48;
const MIN_COLUMN_WIDTH = 16;
const TICK_WIDTH = 64;

function columnsOf(runs, width) {
  const first = runs.reduce((least, run) => Math.min(least, run.time), Infinity);
  const last = runs.reduce((most, run) => Math.max(most, run.time), -Infinity);
  const most = Math.min(MAX_COLUMNS, Math.max(8, width / MIN_COLUMN_WIDTH));
  const countFor = (size) => Math.floor(last / size) - Math.floor(first / size) + 1;
  const period = PERIODS.find(({ size }) => countFor(size) <= most) ?? PERIODS.at(-1);
  const start = Math.floor(first / period.size) * period.size;
  const columns = Array.from({ length: countFor(period.size) }, (_, index) => {
    const since = start + index * period.size;
    return { since, until: since + period.size, total: new Total(), runs: 0, failures: 0 };
  });
  for (const run of runs) {
    const column = columns[Math.floor((run.time - start) / period.size)];
    column.total.add(run);
    column.runs += 1;
    column.failures += run.failed;
  }
  return { period, columns };
}

function tickLabel(time, size) {
  const iso = new Date(time).toISOString();
  if (size >= 30 * DAY) return iso.slice(0, 10);
  return time % DAY === 0 ? iso.slice(5, 10) : iso.slice(11, size < MINUTE ? 19 : 16);
}

// The labels stand at round times, as far apart as they need to be.
function ticksView(columns, size, width) {
  const least = (columns.length * TICK_WIDTH) / Math.max(width, 2 * TICK_WIDTH);
  const step = PERIODS.find((one) => one.size % size === 0 && one.size >= least * size)?.size ?? size;
  const ticks = columns.map(({ since }, index) => {
    const isLabelled = since % step === 0 && index + least / 2 <= columns.length;
    return element("span", "", isLabelled && element("span", "", tickLabel(since, step)));
  });
  return element("div", "ticks", ticks);
}

function columnBar(className, part, whole, isShown) {
  const bar = element("i");
  bar.style.height = percentOf(part, whole);
  return element("span", className, isShown && bar);
}

// A click on a cost lists that period's runs, and one on its failures lists only those.
function columnView(column, tallest, readout) {
  const { since, until, total, runs, failures } = column;
  if (!runs) return element("div", "column");
  const facts = [formatPeriod(since, until), String(total), counted(runs, "run")];
  const text = [...facts, failures && `${formatCount(failures)} with a failure`].filter(Boolean).join(" · ");
  const cost = columnBar(total.isPartial ? "spent partial" : "spent", total.units, tallest.units, true);
  const made = button("column", [cost, columnBar("failed", failures, tallest.failures, failures)], ({ target }) =>
    filter({ since, until, failures: view.failures || Boolean(failures && target.closest(".failed")) }),
  );
  made.ariaLabel = text;
  made.onpointerenter = made.onfocus = () => (readout.textContent = text);
  return made;
}

function chartView(runs, width) {
  const { period, columns } = columnsOf(runs, width);
  const tallest = {
    units: columns.reduce((most, { total }) => (total.units > most ? total.units : most), 0n),
    failures: Math.max(...columns.map((column) => column.failures)),
  };
  const legend = columns.some(({ total }) => total.isPartial) ? " · hatched: not fully priced" : "";
  const whole = `${formatPeriod(columns[0].since, columns.at(-1).until)} · ${period.name} a bar${legend}`;
  const readout = element("span", "readout", whole);
  const plot = element(
    "div",
    "plot",
    columns.map((column) => columnView(column, tallest, readout)),
  );
  plot.onpointerleave = () => (readout.textContent = whole);
  const scale = (className, label, most) =>
    element("div", className, element("b", "", label), element("span", "", most));
  const scales = element(
    "div",
    "scales",
    scale("spent", "Cost", `to ${formatCost(tallest.units)}`),
    scale("failed", "Failures", tallest.failures ? `to ${formatCount(tallest.failures)}` : "none"),
  );
  const heading = element("div", "heading", element("h3", "", "Over time"), readout);
  return element("section", "panel chart", heading, scales, plot, ticksView(columns, period.size, width));
}
