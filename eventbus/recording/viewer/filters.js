// Which runs are listed, and the controls that choose them.

// `since` and `until` are milliseconds since 1970.
const NO_FILTERS = { q: "", failures: false, outcome: "", tags: [], model: "", since: null, until: null };
const ORDERS = {
  oldest: () => 0,
  newest: (one, other) => Number(other.began - one.began),
  slowest: (one, other) => other.durationNs - one.durationNs,
  costliest: (one, other) => Number(other.units ?? -1) - Number(one.units ?? -1),
};
// A dropdown with more choices than this is counted only while it is in use.
const MANY_CHOICES = 500;
// A longer tag may not fit in its dropdown.
const LONG_TAG = 28;

const knownOutcomes = new Set(allRuns.map((run) => run.outcome));
const knownTags = new Set(allRuns.flatMap((run) => run.tags));
const knownModels = new Set(allRuns.flatMap((run) => run.models));
const prefixOf = (tag) => tag.slice(0, tag.indexOf(":") + 1);

function passes(run, { failures, outcome, tags, model, since, until }) {
  return (
    (!failures || run.failed) &&
    (!outcome || run.outcome === outcome) &&
    tags.every((tag) => run.tags.includes(tag)) &&
    (!model || run.models.includes(model)) &&
    (since === null || run.time >= since) &&
    (until === null || run.time < until)
  );
}

// A tag takes the place of one with the same prefix, and narrows any other.
function filterByTag(tag) {
  const others = view.tags.filter((one) => one !== tag && (!prefixOf(tag) || prefixOf(one) !== prefixOf(tag)));
  filter({ tags: [...others, tag] });
}

// Each choice says how many runs it would list, so it is counted under every filter but its own.
function countChoices(select, otherFilters, valuesOf) {
  const isQuick = select.length <= MANY_CHOICES || select === document.activeElement;
  const counts = new Map();
  for (const run of search.runs) {
    if (passes(run, otherFilters)) for (const value of valuesOf(run)) counts.set(value, (counts.get(value) ?? 0) + 1);
  }
  for (const option of isQuick ? select.options : select.selectedOptions) {
    const text = `${option.value} (${formatCount(counts.get(option.value) ?? 0)})`;
    if (option.value && option.textContent !== text) option.textContent = text;
  }
}

const countTags = () => countChoices(byId("tag"), { ...view, tags: view.tags.slice(0, -1) }, (run) => run.tags);

function filterChip(label, without) {
  const made = button("chip filter", label, () => filter(without), "Remove this filter");
  made.ariaLabel = `Remove the filter ${label}`;
  return made;
}

function filterChips(tags) {
  const { model, since, until } = view;
  return [
    ...tags.map((tag) => filterChip(tag, { tags: view.tags.filter((one) => one !== tag) })),
    model && filterChip(model, { model: "" }),
    (since !== null || until !== null) && filterChip(formatPeriod(since, until), { since: null, until: null }),
  ].filter(Boolean);
}

function drawControls() {
  if (byId("search").value !== view.q) byId("search").value = view.q;
  byId("failures").checked = view.failures;
  byId("outcome").value = view.outcome;
  byId("sort").value = view.sort;
  byId("tag").value = view.tags.at(-1) ?? "";
  const chips = filterChips(view.tags.filter((tag) => tag !== view.tags.at(-1) || tag.length > LONG_TAG));
  if (byId("chosen").contains(document.activeElement)) byId("runs").focus();
  byId("chosen").replaceChildren(...chips);
}

function drawCounts(runs) {
  const all = counted(allRuns.length, "run");
  const count = runs.length < allRuns.length ? `${formatCount(runs.length)} of ${all}` : all;
  byId("run-count").textContent = byId("open-runs").textContent = count;
  byId("clear").hidden = !Object.keys(NO_FILTERS).some((name) => String(view[name]) !== String(NO_FILTERS[name]));
  byId("total").textContent = totalOf(runs);
  countChoices(byId("outcome"), { ...view, outcome: "" }, (run) => [run.outcome]);
  countTags();
}

function setUpFilters() {
  for (const [name, values] of Object.entries({ outcome: knownOutcomes, tag: knownTags })) {
    for (const value of [...values].sort()) byId(name).add(new Option(value, value));
    byId(name).hidden = !values.size;
  }
  byId("search").oninput = ({ target }) => filter({ q: target.value }, "typing");
  byId("failures").onchange = ({ target }) => filter({ failures: target.checked });
  for (const name of ["outcome", "sort"]) byId(name).onchange = ({ target }) => filter({ [name]: target.value });
  byId("tag").onfocus = countTags;
  byId("tag").onchange = ({ target }) =>
    filter({ tags: [...new Set([...view.tags.slice(0, -1), target.value])].filter(Boolean) });
  byId("clear").onclick = () => {
    filter(NO_FILTERS);
    byId("runs").focus();
  };
}
