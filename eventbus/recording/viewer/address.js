// The address names what is on the page, so that a link, a reload and Back all land there.

// In a notebook the page is a frame's text. It has no address, and the history is the notebook's.
const hasAddress = /^(file|https?):$/.test(location.protocol);
let lastStep = null;
let retry;

function currentLink() {
  const { q, failures, outcome, tags, model, began, failed, sort, isOverview } = view;
  const moment = (time) => time !== null && new Date(time).toISOString().replace(".000", "");
  const named = [
    ["view", isOverview && "overview"],
    ["run", drawn.run?.id],
    ["span", drawn.node?.id],
    ["q", q],
    ["failures", failures && "1"],
    ["outcome", outcome],
    ...tags.map((tag) => ["tag", tag]),
    ["model", model],
    ["since", moment(began[0])],
    ["until", moment(began[1])],
    ["failed_since", moment(failed[0])],
    ["failed_until", moment(failed[1])],
    ["sort", sort !== "oldest" && sort],
  ];
  const link = new URL(location.href);
  link.hash = new URLSearchParams(named.filter(([, value]) => value));
  return link.href;
}

// Steps of one kind in a row, such as typing or the arrow keys, are one entry in the history. A click is always its own.
function writeAddress(step) {
  clearTimeout(retry);
  if (!hasAddress || currentLink() === location.href) return;
  try {
    history[step && step === lastStep ? "replaceState" : "pushState"](null, "", currentLink());
  } catch {
    // Browsers refuse, or ignore, more than so many changes a second.
  }
  if (currentLink() === location.href) lastStep = step;
  else retry = setTimeout(writeAddress, 1000, step);
}

// `notices` say what in the address could not be followed.
function readAddress() {
  clearTimeout(retry);
  lastStep = null;
  const named = new URLSearchParams(hasAddress ? location.hash.slice(1) : "");
  const notices = [];
  const known = (name, isKnown) =>
    named.getAll(name).filter((value) => {
      if (value && !isKnown(value)) notices.push(`The link's ${name} “${value.slice(0, 100)}” is not in this page.`);
      return value && isKnown(value);
    });
  const moment = (name) => known(name, (text) => !isNaN(parseMoment(text))).map(parseMoment)[0] ?? null;
  const filters = {
    q: named.get("q") ?? "",
    failures: named.has("failures") && !/^(0|false|no|off)$/i.test(named.get("failures")),
    outcome: known("outcome", (outcome) => knownOutcomes.has(outcome))[0] ?? "",
    tags: [...new Set(known("tag", (tag) => knownTags.has(tag)))],
    model: known("model", (model) => knownModels.has(model))[0] ?? "",
    began: [moment("since"), moment("until")],
    failed: [moment("failed_since"), moment("failed_until")],
    sort: known("sort", (sort) => Object.hasOwn(ORDERS, sort))[0] ?? "oldest",
    isOverview: named.get("view") === "overview",
  };
  return { filters, ...findLinked(named.get("run") ?? "", named.get("span") ?? "", notices), notices };
}

// A time with no offset is in UTC, as on the command line. In an address, an offset's "+" reads as a space.
function parseMoment(text) {
  const form = /^(\d{4}-\d\d-\d\d)(?:[T ]+(\d\d?)(:\d\d(?::\d\d(?:\.\d+)?)?))?(?: *(?:Z|UTC|GMT)| *([-+ ])(\d\d):?(\d\d)?)?$/i;
  const [, date, hour = "0", rest = ":00", sign, hours, minutes = "00"] = text.trim().match(form) ?? [];
  const offset = sign ? `${sign.replace(" ", "+")}${hours}:${minutes}` : "Z";
  return date ? Date.parse(`${date}T${hour.padStart(2, "0")}${rest}${offset}`) : NaN;
}

// A span's id is enough to find it, whatever the link says of its run.
function findLinked(runId, spanId, notices) {
  const named = runId ? allRuns.filter(({ id }) => id.toLowerCase().startsWith(runId.toLowerCase())) : [];
  for (const run of spanId ? [...named, ...allRuns] : []) {
    const node = run.find(spanId) ?? run.find(spanId.toLowerCase());
    if (node) return { run, node };
  }
  if (runId && !named.length) notices.push("The link names a run that is not in this page.");
  else if (spanId) notices.push("The link names a span that is not in this page.");
  if (named.length > 1) notices.push(`The link's id fits ${counted(named.length, "run")}, and this is the first.`);
  return { run: named[0] };
}
