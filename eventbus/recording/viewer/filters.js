// Which runs are listed, and the controls that choose them.

// A period is `[since, until]` in milliseconds since 1970, and either may be null. `began` and `failed` are periods.
const ANY_TIME = [null, null];
const NO_FILTERS = { q: "", failures: false, outcome: "", tags: [], model: "", began: ANY_TIME, failed: ANY_TIME };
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

const knownOutcomes = new Set(allRuns.flatMap((run) => run.outcomes));
const knownTags = new Set(allRuns.flatMap((run) => run.tags));
const knownModels = new Set(allRuns.flatMap((run) => run.models));
const prefixOf = (tag) => tag.slice(0, tag.indexOf(":") + 1);

// Tags of one group are alternatives, as on the command line. A tag without a prefix is a group of its own.
const groupOf = (tag) => prefixOf(tag) || tag;
const hasTags = (own, tags) => tags.every((tag) => tags.some((one) => groupOf(one) === groupOf(tag) && own.includes(one)));
const isAnyTime = ([since, until]) => since === null && until === null;
const isWithin = (time, [since, until]) => (since === null || time >= since) && (until === null || time < until);

function passes(run, { failures, outcome, tags, model, began, failed }) {
  return (
    (!failures || run.failed) &&
    (!outcome || run.outcomes.includes(outcome)) &&
    hasTags(run.tags, tags) &&
    (!model || run.models.includes(model)) &&
    isWithin(run.time, began) &&
    (isAnyTime(failed) || (run.failed && isWithin(run.failedAt, failed)))
  );
}

// A run may serve several tenants. Under a tag with a prefix, only that tag's part of it counts, as in `stats --by`.
function sharesOf(run) {
  const owners = view.tags.filter(prefixOf);
  return owners.length ? run.shares.filter((share) => hasTags(share.tags, owners)) : run.shares;
}

const isShared = (run) => sharesOf(run).length < run.shares.length;
const costsOf = (run) => (isShared(run) ? sharesOf(run) : [run]);

function sharedNote(runs) {
  const shared = runs.filter(isShared).length;
  return shared ? `Of ${counted(shared, "shared run")}, only the part of ${view.tags.filter(prefixOf).join(", ")} counts.` : "";
}

// A tag takes the place of those of its group, and narrows any other.
const withoutGroup = (tag) => view.tags.filter((one) => groupOf(one) !== groupOf(tag));
const filterByTag = (tag) => filter({ tags: [...withoutGroup(tag), tag] });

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

function countTags() {
  const choices = (run) => run.tags.filter((tag) => hasTags(run.tags, withoutGroup(tag)));
  countChoices(byId("tag"), { ...view, tags: [] }, choices);
}

function filterChip(label, without) {
  const made = button("chip filter", label, () => filter(without), "Remove this filter");
  made.ariaLabel = `Remove the filter ${label}`;
  return made;
}

function filterChips(tags) {
  const { model, began, failed } = view;
  return [
    ...tags.map((tag) => filterChip(tag, { tags: view.tags.filter((one) => one !== tag) })),
    model && filterChip(model, { model: "" }),
    !isAnyTime(began) && filterChip(formatPeriod(...began), { began: ANY_TIME }),
    !isAnyTime(failed) && filterChip(`failed ${formatPeriod(...failed)}`, { failed: ANY_TIME }),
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
  byId("total").textContent = totalOf(runs.flatMap(costsOf));
  byId("shared").textContent = sharedNote(runs);
  countChoices(byId("outcome"), { ...view, outcome: "" }, (run) => run.outcomes);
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
    target.value ? filterByTag(target.value) : filter({ tags: view.tags.slice(0, -1) });
  byId("clear").onclick = () => {
    filter(NO_FILTERS);
    byId("runs").focus();
  };
}
