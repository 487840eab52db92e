// The listed runs' cost and failures over time. A cost counts where its run began, and a failure where it happened.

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
  const times = runs.flatMap((run) => [run.time, run.failedAt ?? run.time]);
  const [first, last] = [Math.min, Math.max].map((pick) => times.reduce((one, other) => pick(one, other)));
  const most = Math.min(MAX_COLUMNS, Math.max(8, width / MIN_COLUMN_WIDTH));
  const countFor = (size) => Math.floor(last / size) - Math.floor(first / size) + 1;
  const period = PERIODS.find(({ size }) => countFor(size) <= most) ?? PERIODS.at(-1);
  const start = Math.floor(first / period.size) * period.size;
  const columns = Array.from({ length: countFor(period.size) }, (_, index) => {
    const since = start + index * period.size;
    return { since, until: since + period.size, total: new Total(), runs: 0, failures: 0 };
  });
  const columnAt = (time) => columns[Math.floor((time - start) / period.size)];
  for (const run of runs) {
    for (const part of costsOf(run)) columnAt(run.time).total.add(part);
    columnAt(run.time).runs += 1;
    if (run.failed) columnAt(run.failedAt).failures += 1;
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

// A click narrows the list to the runs that the bar counts, so it keeps the bounds of a period that is chosen already.
function columnView({ since, until, total, runs, failures }, tallest, readout) {
  const bar = (className, name, facts, part, whole) => {
    const [from, to] = view[name];
    const period = [Math.max(since, from ?? since), Math.min(until, to ?? until)];
    const fill = element("i");
    fill.style.height = percentOf(part, whole);
    const made = button(className, fill, () => filter({ [name]: period }));
    made.ariaLabel = [formatPeriod(...period), ...facts].join(" · ");
    made.onpointerenter = made.onfocus = () => (readout.textContent = made.ariaLabel);
    return made;
  };
  const spent = total.isPartial ? "spent partial" : "spent";
  return element(
    "div",
    "column",
    runs ? bar(spent, "began", [total, counted(runs, "run")], total.units, tallest.units) : element("span", "spent"),
    failures && bar("failed", "failed", [`${counted(failures, "run")} with a failure`], failures, tallest.failures),
  );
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
